"""Measuring a step, and writing its metrics down."""

import json
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tercet.utils import distributed, hardware
from tercet.utils.files import read_lines
from tercet.utils.run.trackers import BUILT_IN, Tracker
from tercet.utils.storage.ledger import Ledger
from tercet.utils.storage.names import METRICS, ROLLOUTS

LOGS = (METRICS, ROLLOUTS)

# Dense bf16 TFLOP/s from the makers' data sheets. The first name found in the device's name counts.
PEAK_TERAFLOPS = {
    **{"B200": 2250, "H200 NVL": 835, "H200": 989, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989},
    **{"A100": 312, "L40S": 362, "L40": 181, "L4": 121, "A10": 125, "RTX 4090": 165, "RTX 3090": 71, "V100": 125},
}


@dataclass(frozen=True)
class Step:
    """What a step gives the logs."""

    metrics: dict[str, float]
    rollouts: list[dict[str, Any]] = field(default_factory=list)


def now() -> float:
    """The time, once the device has caught up."""
    hardware.current().synchronize()
    return time.perf_counter()


class Clock:
    """Times the phases of a step."""

    def __init__(self) -> None:
        self.phases: dict[str, float] = {}
        self._start = 0.0

    def start(self) -> None:
        self.phases, self._start = {}, now()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = now()
        with torch.profiler.record_function(name):
            yield
        self.phases[name] = self.phases.get(name, 0.0) + now() - start

    def stop(self, tokens: float, flops: float) -> dict[str, float]:
        seconds = now() - self._start
        device = hardware.current()
        speed = {"seconds": seconds, "tokens_per_second": tokens / seconds}
        speed["peak_memory_gb"] = device.peak_memory() / hardware.GIB
        if peak := next((peak for name, peak in PEAK_TERAFLOPS.items() if name in device.name), None):
            speed["flop_utilisation"] = flops / seconds / (peak * 1e12 * distributed.world_size())
        return speed | {f"{name}_seconds": spent for name, spent in self.phases.items()}


@contextmanager
def traced(file: Path | None) -> Iterator[None]:
    """Write a Chrome trace of what runs inside."""
    if file is None or distributed.rank() != 0:
        yield
        return
    with torch.profiler.profile() as profiler:
        yield
    profiler.export_chrome_trace(str(file))


def finite(value: Any) -> Any:
    """The value with None for each NaN or infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {name: finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Journal:
    """metrics.jsonl, rollouts.jsonl, TensorBoard and the trackers, written by the first rank."""

    def __init__(
        self, ledger: Ledger, board: Path, sizes: Mapping[str, int], step: int, trackers: Sequence[str]
    ) -> None:
        """Cut the logs back to the given sizes, which they had at `step`."""
        self._ledger, self._folder, self._board = ledger, ledger.folder, None
        self._trackers: list[Tracker] = []
        if distributed.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            for name, size in self.sizes().items():
                os.truncate(self._folder / name, min(size, sizes.get(name, 0)))
            earlier = set(board.glob("*"))
            self._board = SummaryWriter(str(board), purge_step=step + 1 if step else None)
            ledger.adopt(set(board.glob(f"events.*.{os.getpid()}.*")) - earlier)
            self._trackers = [Tracker(name, ledger.run, ledger.folder) for name in trackers if name not in BUILT_IN]

    def record(self, step: int, metrics: Mapping[str, Any], rollouts: list[dict[str, Any]]) -> None:
        self.plot(step, metrics)
        lines: list[Sequence[Mapping[str, Any]]] = [[metrics], rollouts]
        for name, rows in zip(LOGS, lines, strict=True):
            if rows and self._board:
                self._ledger.add(self._folder / name)
                with (self._folder / name).open("a", encoding="utf-8") as log:
                    log.writelines(json.dumps(finite({"step": step, **row})) + "\n" for row in rows)

    def plot(self, step: int, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            if self._board and isinstance(value, int | float):
                self._board.add_scalar(name, value, step)
        for tracker in self._trackers:
            tracker.log(step, metrics)

    def series(self, name: str) -> list[tuple[float, int]]:
        """A metric's values so far, each with its step."""
        return [(it[name], it["step"]) for it in read_lines(self._folder / METRICS) if it.get(name) is not None]

    def sizes(self) -> dict[str, int]:
        files = (self._folder / name for name in LOGS)
        return {file.name: file.stat().st_size for file in files if file in self._ledger and file.exists()}

    def close(self) -> None:
        if self._board:
            self._board.close()
        for tracker in self._trackers:
            tracker.close()
