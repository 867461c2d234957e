"""As much of `torch.cuda` as `hardware.Gpu` uses."""

from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tercet.utils.hardware import GIB, Cpu

aten = torch.ops.aten

DOWNLOADS = {torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu}  # on a CPU, these call no operator
SIZED_BY_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
ALSO_WAITING = set()  # operators that wait only on some GPUs, for a test to name


class NoDownloads(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in DOWNLOADS:
            raise RuntimeError(f"called a synchronizing CUDA operation ({function.__name__})")
        return function(*args, **(kwargs or {}))


class NoWaits(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif operator is aten.lift_fresh.default:  # `torch.tensor([...])` uploads; a lone number is only an argument
            waits = args[0].ndim > 0
        else:
            waits = bool(SIZED_BY_VALUES.intersection(operator.tags)) or operator in ALSO_WAITING
        if waits:
            raise RuntimeError(f"called a synchronizing CUDA operation ({operator})")
        return operator(*args, **(kwargs or {}))


@contextmanager
def refusing_host_waits():
    with NoDownloads(), NoWaits():
        yield


class Graph(TorchDispatchMode):
    """Holds memory, not Python objects: a replay runs no Python, and does not see `weight.data = ...`."""

    def __init__(self, counts):
        super().__init__()
        self._counts, self._kernels, self._overwritten = counts, [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = dict(zip((it.name for it in operator._schema.arguments), args, strict=False)) | kwargs
        written = [given[it.name] for it in operator._schema.arguments if it.alias_info and it.alias_info.is_write]
        self._overwritten += [(it.detach(), it.clone()) for it in tree_leaves(written)]
        result = operator(*args, **kwargs)
        if not operator.is_view and operator is not aten._unsafe_view.default:
            outputs = [] if written else tree_leaves(result)
            self._kernels.append((operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, outputs))))
        return result

    def undo(self):
        """A capture runs nothing."""
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)

    def replay(self):
        self._counts["replays"] += 1
        for operator, args, kwargs, outputs in self._kernels:
            result = operator(*args, **kwargs)
            for buffer, values in zip(outputs, result if isinstance(result, tuple) else [result], strict=False):
                buffer.copy_(values)


class Stream:
    def wait_stream(self, other):
        pass


class Cuda:
    Stream = current_stream = Stream
    graph_pool_handle = object
    stream = nullcontext
    max_memory_allocated = Cpu().peak_memory

    def __init__(self):
        self.counts, self._debugging, self.free_memory = Counter(), ExitStack(), 80 * GIB

    def get_device_properties(self, _):
        return SimpleNamespace(name="GPU stand-in", total_memory=80 * GIB, major=9)

    def mem_get_info(self, _):
        return self.free_memory, 80 * GIB

    def memory_reserved(self):
        return 0

    memory_allocated = memory_reserved

    def synchronize(self, *_):
        pass

    set_device = empty_cache = reset_peak_memory_stats = synchronize

    def set_sync_debug_mode(self, mode):
        self._debugging.close()
        if mode == "error":
            self._debugging.enter_context(refusing_host_waits())

    def CUDAGraph(self):
        return Graph(self.counts)

    @contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        try:
            with graph, refusing_host_waits():
                yield
        finally:
            graph.undo()
        self.counts["captures"] += 1
