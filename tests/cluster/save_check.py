"""Times a save on four ranks with a delay in each write of tensors, and counts what each rank reads back.

PYTHONPATH=. .venv/bin/torchrun --nproc_per_node 4 tests/cluster/save_check.py FOLDER
"""

import os
import sys
import time
from pathlib import Path

from tercet.utils import distributed
from tercet.utils.run import checkpoint
from tercet.utils.storage import shards
from tests.support import BUNDLED_PAIRS, save_model, stage_flags, tercet, write_rows

DELAY = 3
delays, seconds, values_read = [], [], []


def slow_write(file, tensors, write=shards._write):
    time.sleep(DELAY)
    delays.append(DELAY)
    write(file, tensors)


def timed_save(*given, save=checkpoint.save):
    distributed.barrier()
    start, path = time.monotonic(), save(*given)
    seconds.append(time.monotonic() - start)
    return path


def counted_read(self, *given, read=shards.Shards.read):
    values_read.append(len(values := read(self, *given)))
    return values


if __name__ == "__main__":
    shards._write, checkpoint.save, shards.Shards.read = slow_write, timed_save, counted_read
    folder, first = Path(sys.argv[1]), os.environ["RANK"] == "0"
    distributed.start()
    distributed.on_first_rank(lambda: (save_model(folder / "base"), write_rows(folder / "pairs.jsonl", BUNDLED_PAIRS)))
    for zero_stage in (0, 2, 3):
        flags = stage_flags("sft", folder, output_dir=folder / str(zero_stage), zero_stage=zero_stage, max_steps=1)
        delays.clear()
        values_read.clear()
        tercet("sft", **flags)
        serial = sum(distributed.gather(sum(delays)))
        tercet("sft", **flags, resume_from=folder / f"{zero_stage}/checkpoints/step-1", eval_interval=1, seed=1)
        read = distributed.gather(sum(values_read))
        if first:
            print(f"ZeRO-{zero_stage}: saved in {seconds[-1]:.2f} s, of {serial:.1f} s of writes; values read: {read}")
        assert seconds[-1] < serial / 3
