import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fakes.modal_server import FakeModal

with tempfile.TemporaryDirectory(prefix="modal-server-") as folder, FakeModal(Path(folder)) as server:
    # This server has no card, and says so.
    server.faults.cards = {}
    others = {name: value for name, value in os.environ.items() if not name.startswith("MODAL_")}
    code = subprocess.call(sys.argv[1:], env={**others, **server.env})
sys.exit(code)
