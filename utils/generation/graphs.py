"""Decoding steps replayed as CUDA graphs, one for each bucket of batch sizes."""

from collections.abc import Callable
from functools import partial

from tercet.utils.hardware import Gpu


def bucket(rows: int, most: int) -> int:
    """The batch size at which `rows` live rows run: a power of two up to 16, then in steps of 16 or of a quarter."""
    power = 1 << (rows - 1).bit_length()
    step = min(power, max(16, power // 8))
    return min(-(-rows // step) * step, most)


class Graphs:
    """Captures `step(size)` for every bucket. That must work in place on tensors that never move.

    A step that makes the host wait, which a graph cannot do, raises a RuntimeError.
    """

    def __init__(self, gpu: Gpu, step: Callable[[int], None], most: int) -> None:
        self._most, self._replays, pool = most, {}, gpu.graph_pool()
        for size in sorted({bucket(rows, most) for rows in range(1, most + 1)}, reverse=True):
            sized = partial(step, size)
            if gpu.compiles:  # which waits for the device
                sized()
            gpu.rehearse(sized)
            self._replays[size] = gpu.capture(sized, pool)

    def __call__(self, rows: int) -> None:
        self._replays[bucket(rows, self._most)]()
