import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.speed import commands, functions, watch

torch.manual_seed(0)
with tempfile.TemporaryDirectory() as folder:
    tables = {
        "functions": functions.table(),
        "commands": commands.time_table(Path(folder)),
        "memory": commands.memory_table(Path(folder)),
        "watch": watch.table(),
    }
    for name in sys.argv[1:] or tables:
        print()
        for line in tables[name]:
            print(line, flush=True)
