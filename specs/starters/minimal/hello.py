"""What lands in $GPURUN_OUT is evidence, and metrics.json becomes the phase's metrics."""

import json
import os
import sys
from pathlib import Path

who = sys.argv[1]
print(f"Hello, {who}!")
Path(os.environ["GPURUN_OUT"], "metrics.json").write_text(json.dumps({"letters": len(who)}))
