"""Where a side's steps spend their time on a CPU: in matrix products, in attention, or elsewhere."""

import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch._C._profiler import _ExperimentalConfig

from scripts.bench.workload import Timing

ONEDNN = "mkldnn::_linear_pointwise"
# For each operator that multiplies matrices, the place of the left factor among its arguments.
PRODUCTS = {ONEDNN: 0, "aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1, "aten::baddbmm": 1}


def profiler() -> torch.profiler.profile:
    """It watches all threads, since continuous batching decodes in one of its own."""
    return torch.profiler.profile(record_shapes=True, experimental_config=_ExperimentalConfig(profile_all_threads=True))


def costs(finished: Any, steps: Sequence[Timing]) -> dict[str, float]:
    """The mean over these consecutive steps, from a profiler that ran during them."""
    clock_offset = time.time() - time.perf_counter()
    start, end = ((it + clock_offset) * 1e9 for it in (steps[0]["end"] - steps[0]["seconds"], steps[-1]["end"]))
    totals = {"product_gigaflops": 0.0, "product_seconds": 0.0, "attention_seconds": 0.0}
    for event in sorted(finished.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        name = event.name()
        if not start <= event.start_ns() < end or not (name in PRODUCTS or "scaled_dot_product" in name):
            continue
        start = event.end_ns()  # what it calls is part of it
        totals["product_seconds" if name in PRODUCTS else "attention_seconds"] += event.duration_ns() / 1e9
        if name in PRODUCTS:
            left, right = event.shapes()[PRODUCTS[name] :][:2]
            totals["product_gigaflops"] += 2 * math.prod(left) * right[0 if name == ONEDNN else -1] / 1e9
    totals["other_seconds"] = sum(step["seconds"] for step in steps)
    totals["other_seconds"] -= totals["product_seconds"] + totals["attention_seconds"]
    return {name: total / len(steps) for name, total in totals.items()}
