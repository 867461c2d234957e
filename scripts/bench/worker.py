"""Runs one side: `python -m scripts.bench.worker WAY WORKLOAD RESULT [STEPS_TO_PROFILE]`.

A way is MODULE.FUNCTION, or MODULE.FUNCTION:N for micro-batches of N rows.
"""

import json
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path

from scripts.bench import profile
from scripts.bench.kernels import share_with_this_process
from scripts.bench.workload import Workload
from tercet.utils import hardware


def main(way: str, workload: str, result: str, profiled: str = "0") -> None:
    side, _, rows = way.partition(":")
    module, function = side.split(".")
    _kernels = None if module == "ours" else share_with_this_process()
    work = Workload(**json.loads(Path(workload).read_text()) | {"micro_batch": int(rows) if rows else None})
    with profile.profiler() if int(profiled) else nullcontext() as profiler:
        steps = list(getattr(import_module(f"scripts.bench.{module}"), function)(work))
    found = {"steps": steps, "peak_bytes": hardware.current().peak_memory()}
    if profiler:
        found["profile"] = profile.costs(profiler, steps[-int(profiled) :])
    Path(result).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
