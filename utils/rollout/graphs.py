"""Decoding steps replayed as CUDA graphs, one for each bucket of batch sizes."""

from collections.abc import Callable

import torch

from tercet.utils.errors import first_line
from tercet.utils.log import warn


def bucket(rows: int, slots: int) -> int:
    """The batch size at which `rows` live rows run: a power of two up to 16, then a multiple of 16."""
    return min(1 << (rows - 1).bit_length() if rows <= 16 else -(-rows // 16) * 16, slots)


class Graphs:
    """Runs `step(size)`, which must work in place on tensors that never move."""

    def __init__(self) -> None:
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._usable = True

    def run(self, step: Callable[[int], None], size: int) -> None:
        if size in self._graphs:
            self._graphs[size].replay()
        elif not self._usable:
            step(size)
        elif self._runs_without_waiting(step, size):  # the warm-up is this call's step; capturing runs nothing
            self._graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[size], self._pool, self._stream, capture_error_mode="thread_local"):
                step(size)
        else:
            self._usable = False
            step(size)

    def _runs_without_waiting(self, step: Callable[[int], None], size: int) -> bool:
        """Some models (experts, dynamic RoPE) read values back to the host, which a graph cannot do."""
        self._stream.wait_stream(torch.cuda.current_stream())
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self._stream):
                step(size)
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            warn(f"Decoding without CUDA graphs: {first_line(error)}")
            return False
        finally:
            torch.cuda.set_sync_debug_mode("default")
            torch.cuda.current_stream().wait_stream(self._stream)
        return True
