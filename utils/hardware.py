"""The device of this process, settled once. Every call into `torch.cuda` is here."""

import os
import resource
import shutil
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import cache, cached_property
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from torch import Tensor

from tercet.utils.errors import UserError, first_line

GIB = 2**30
RUNTIME_BYTES = GIB  # of a GPU, for CUDA's context, NCCL's buffers and the kernels' workspaces
ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # the first that is set counts
Step = Callable[[], None]


class Cpu:
    place = torch.device("cpu")
    is_gpu = False
    name = "CPU"
    dtype = torch.float32  # what --dtype auto means

    def __str__(self) -> str:
        return f"{self.name}, {self.memory / GIB:.0f} GiB"

    @property
    def memory(self) -> int:
        return psutil.virtual_memory().total

    def available_memory(self) -> int:
        """All of it. What other programs hold changes by the second, and a run should not depend on that."""
        return self.memory

    def has_flash(self, dtype: torch.dtype) -> bool:
        return False

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """Two half-precision matrices' product in fp32. A second product finds what the first one's rounding lost."""
        rounded = left @ right
        return rounded.float().add_(torch.addmm(rounded, left, right, beta=-1))

    def select(self) -> None:
        """Make this the device of the calling thread."""

    def synchronize(self) -> None:
        pass

    def peak_memory(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def release_unused(self) -> None:
        pass

    def start_afresh(self) -> None:
        """Give back what is cached, and count the peak from here."""


class Gpu:
    is_gpu = True

    def __init__(self, place: torch.device, cuda: Any = torch.cuda) -> None:
        self.place, self._cuda = place, cuda
        properties = cuda.get_device_properties(place)
        self.name, self.memory = properties.name, properties.total_memory
        self._ampere = properties.major >= 8  # the first with bf16 and flash attention
        self.dtype = torch.bfloat16 if self._ampere else torch.float32
        # Triton builds its launchers with a C compiler. TORCH_COMPILE_DISABLE is torch's own switch.
        compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))) and find_spec("triton")
        self.compiles = place.type == "cuda" and bool(compiler) and os.environ.get("TORCH_COMPILE_DISABLE") != "1"

    def __str__(self) -> str:
        return f"{self.name} ({self.place}), {self.memory / GIB:.0f} GiB"

    def available_memory(self) -> int:
        """The card's memory, less what other processes and this one's tensors hold now.

        That is counted in whole GiB beyond the runtime's own, so a card that nobody else uses always gives the same.
        """
        cuda = self._cuda
        free = cuda.mem_get_info(self.place)[0] + cuda.memory_reserved() - cuda.memory_allocated()
        return self.memory - max(round((self.memory - free - RUNTIME_BYTES) / GIB), 0) * GIB

    def has_flash(self, dtype: torch.dtype) -> bool:
        return self._ampere and dtype in (torch.bfloat16, torch.float16)

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """The usual kernel, writing out the fp32 sums that it has anyway."""
        return torch.mm(left, right, out_dtype=torch.float32)

    def select(self) -> None:
        self._cuda.set_device(self.place)

    def synchronize(self) -> None:
        self._cuda.synchronize()

    def peak_memory(self) -> int:
        return self._cuda.max_memory_allocated()

    def release_unused(self) -> None:
        """Give back what the allocator keeps for other streams, or in gaps that a large tensor could not use."""
        self._cuda.empty_cache()

    def start_afresh(self) -> None:
        self.release_unused()
        self._cuda.reset_peak_memory_stats()

    def graph_pool(self) -> object:
        """Memory for graphs to share, which lasts as long as one of them does."""
        return self._cuda.graph_pool_handle()

    def rehearse(self, step: Step) -> None:
        """Run a step on the stream that will capture it. One that makes the host wait raises a RuntimeError."""
        self._stream.wait_stream(self._cuda.current_stream())
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        self._cuda.set_sync_debug_mode("error")
        try:
            with self._cuda.stream(self._stream):
                step()
        finally:
            self._cuda.set_sync_debug_mode("default")
            self._cuda.current_stream().wait_stream(self._stream)

    def capture(self, step: Step, pool: object) -> Step:
        """Record a step's kernels without running them, and return what replays them."""
        graph = self._cuda.CUDAGraph()
        # The outer context restores the stream, which torch's does not if the capture fails.
        with self._cuda.stream(self._stream), self._cuda.graph(graph, pool, self._stream, "thread_local"):
            step()
        return graph.replay

    @cached_property
    def _stream(self) -> Any:
        return self._cuda.Stream()


@cache
def current() -> Cpu | Gpu:
    if os.environ.get("DS_ACCELERATOR") == "cpu":  # DeepSpeed's switch, which its launcher passes on unchanged
        return Cpu()
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        available = torch.cuda.is_available()
    if available:
        return _own_gpu()
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (complaints or _machine_has_gpu()):
        build = "this build of torch has no CUDA" if torch.version.cuda is None else "CUDA does not start"
        raise _unusable(str(complaints[0].message) if complaints else build)
    return Cpu()


def _own_gpu() -> Gpu:
    count, index = torch.cuda.device_count(), int(os.environ.get("LOCAL_RANK", "0"))
    if count == 1:  # as under Slurm's --gpus-per-task 1. DeepSpeed takes the device's number from this variable too.
        index, os.environ["LOCAL_RANK"] = 0, "0"
    if index >= count:
        raise UserError(f"This node has at least {index + 1} ranks, but only {count} GPUs are visible.")
    place = torch.device("cuda", index)
    _use_expandable_segments()
    try:
        torch.cuda.set_device(place)
        torch.ones(1, device=place).item()  # fails if torch has no kernels for this GPU
    except RuntimeError as error:
        raise _unusable(first_line(error)) from error
    return Gpu(place)


def _use_expandable_segments() -> None:
    """Packed batches all differ in size. In fixed segments, the gaps between them would waste up to a third."""
    given = next(filter(None, map(os.environ.get, ALLOCATOR_VARIABLES)), "")
    if "expandable_segments" not in given and "cudaMallocAsync" not in given:
        torch._C._accelerator_setAllocatorSettings(",".join(filter(None, (given, "expandable_segments:True"))))


def _machine_has_gpu() -> bool:
    if torch.cuda.device_count():  # asks the driver, whatever its version
        return True
    tool = shutil.which("nvidia-smi")
    return bool(tool and subprocess.run([tool, "-L"], capture_output=True, check=False).stdout.startswith(b"GPU"))


def _unusable(reason: str) -> UserError:
    return UserError(
        f"This machine has a GPU that torch {torch.__version__} cannot use: {reason.rstrip('.')}. Install a torch that "
        "suits the GPU and its driver. To run on the CPU instead, set DS_ACCELERATOR=cpu."
    )
