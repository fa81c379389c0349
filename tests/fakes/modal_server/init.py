"""Runs inside a container: starts its command, and obeys one JSON order a line on standard input."""

import json
import os
import subprocess
import sys
import threading


def report(**message):
    os.write(1, json.dumps(message).encode() + b"\n")


def spawn(key, arguments):
    try:
        process = subprocess.Popen(arguments, stdin=subprocess.DEVNULL, stdout=2)
    except OSError as error:
        report(key=key, code=127, error=str(error))
        return None
    threading.Thread(target=lambda: report(key=key, code=process.wait()), daemon=True).start()
    return process


main = spawn("main", sys.argv[1:])
for line in sys.stdin:
    order = json.loads(line)
    if "signal" not in order:
        spawn(order["key"], order["arguments"])
    elif main is not None:
        main.send_signal(order["signal"])
# Every other process of the container ends with this one.
os._exit(0)
