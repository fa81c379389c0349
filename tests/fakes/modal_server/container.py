"""Containers under bubblewrap: a private root folder, this machine's programs read-only, no network."""

import asyncio
import json
import os
import sys
from pathlib import Path

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/sys", "/var/lib/dpkg")
PATH = (
    f"/__modal/bin:{Path(sys.executable).parent}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
)

_PROGRAMS = {
    # A build has no network, so a package can be "installed" only if this machine has it.
    "apt-get": """#!/bin/sh
[ "$1" = install ] || exit 0
shift
for name; do
  case $name in -*) continue;; esac
  dpkg-query -s "$name" >/dev/null 2>&1 || { echo "E: Unable to locate package $name" >&2; exit 100; }
done
""",
    # As on a version 2 Volume, `sync MOUNT` returns once the changes are committed.
    "sync": """#!/bin/sh
case $(readlink -f "$1") in /__modal/volumes/*) ;; *) exit 0;; esac
: >"/__modal/syncs/$$"
while [ -e "/__modal/syncs/$$" ]; do sleep 0.01; done
""",
}


def new_root(root):
    for folder in ("tmp", "root", "__modal/bin", "__modal/syncs"):
        (root / folder).mkdir(parents=True)
    for name, text in _PROGRAMS.items():
        (root / "__modal/bin" / name).write_text(text)
        (root / "__modal/bin" / name).chmod(0o755)


class Container:
    @classmethod
    async def start(cls, root, arguments, env, console, *, binds=(), workdir="/"):
        """`binds` are pairs of a folder here and its place there. Output goes to the file `console`."""
        command = ["bwrap", "--bind", root, "/", "--proc", "/proc", "--dev", "/dev"]
        command += [
            "--unshare-pid",
            "--unshare-net",
            "--unshare-uts",
            "--hostname",
            "modal",
            "--die-with-parent",
        ]
        for folder in dict.fromkeys((*_SYSTEM, sys.base_prefix, sys.prefix)):
            command += ["--ro-bind-try", folder, folder]
        for source, target in binds:
            command += ["--bind", source, target]
        command += ["--ro-bind", Path(__file__).with_name("init.py"), "/__modal/init.py", "--chdir", workdir]
        command += [os.path.realpath(sys.executable), "-IS", "/__modal/init.py", *arguments]
        self = cls()
        with open(console, "ab") as output:
            self._process = await asyncio.create_subprocess_exec(
                *command,
                env={"HOME": "/root", "PIP_NO_INDEX": "1", **env},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=output,
                start_new_session=True,
            )
        self._reports = {"main": asyncio.get_running_loop().create_future()}
        self.ended = asyncio.create_task(self._listen())
        return self

    async def _listen(self):
        """Ends, once no process is left, with the command's report."""
        async for line in self._process.stdout:
            report = json.loads(line)
            self._reports[report["key"]].set_result(report)
            if report["key"] == "main":
                self.kill()
        await self._process.wait()
        for future in self._reports.values():
            if not future.done():
                future.set_result({"code": -9})
        return self._reports["main"].result()

    def execute(self, key, arguments):
        if key not in self._reports:
            self._reports[key] = asyncio.get_running_loop().create_future()
            self._order(key=key, arguments=list(arguments))

    async def outcome(self, key):
        return await asyncio.shield(self._reports[key])

    def signal(self, number):
        self._order(signal=int(number))

    def kill(self):
        self._process.stdin.close()

    def _order(self, **order):
        if not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
