"""Adds up the predicted cost of whatever runs on the null GPU."""

from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from tests.nullgpu import driver, roofline
from tests.nullgpu.cards import HOST_LINK, LAUNCH_SECONDS
from tests.nullgpu.patching import around

COMMUNICATION, COPIES, OPTIMIZER = "communication", "copies to and from the host", "optimizer"
TRANSFERS = (COMMUNICATION, COPIES)


@dataclass
class Costs:
    seconds: Counter = field(default_factory=Counter)  # by kind of work
    launches: float = 0
    waits: float = 0
    # For each layer that decodes from the cache: its window or None, and the bytes that it reads for a cached token.
    # Only whoever runs the step knows how many tokens those are.
    cache_reads: list = field(default_factory=list)

    @property
    def total(self):
        return sum(self.seconds.values())

    def add(self, other, times=1):
        self.seconds.update({kind: seconds * times for kind, seconds in other.seconds.items()})
        self.launches += other.launches * times
        self.waits += other.waits * times
        self.cache_reads += other.cache_reads


class Meter(TorchDispatchMode):
    """A process makes one. It sees torch's operators, and Triton's launches, while something is being recorded."""

    def __init__(self):
        super().__init__()
        self.card, self._counters = driver.card(), driver.counters()
        self._recordings = []
        self._counted = self._counts()
        self._lengths = {}  # of packed sequences, by the address of their offsets
        self._watch_triton()

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch.compile would leave everything eager while this is active

    @property
    def is_recording(self):
        return bool(self._recordings)

    @property
    def costs(self):
        """The innermost recording, or one that nobody reads."""
        return self._recordings[-1] if self._recordings else Costs()

    @contextmanager
    def recording(self):
        """Yield the costs of what runs inside. They count towards an outer recording only if they are added to it."""
        self._take_counts()
        self._recordings.append(Costs())
        try:
            with self if len(self._recordings) == 1 else nullcontext():
                yield self.costs
        finally:
            self._take_counts()
            self._recordings.pop()

    def recording_a_part(self):
        """The same, but only within another recording, since watching operators is slow."""
        return self.recording() if self.is_recording else nullcontext(Costs())

    def note_lengths(self, key_offsets, query_lengths, key_lengths):
        """Flash attention's cost depends on the values of its offsets, which the null GPU does not hold."""
        self._lengths[key_offsets.data_ptr()] = query_lengths, key_lengths

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, before = kwargs or {}, self._counters.launches
        result = operator(*args, **kwargs)
        launches, name = self._counters.launches - before, operator.__name__.partition(".")[0]
        if name.startswith("_flash_attention"):
            self._charge(self._flash(name.endswith("backward"), args, kwargs), launches)
        elif (launches and operator.namespace != "c10d") or name == "_grouped_mm":  # which may skip empty groups
            self._charge(roofline.of_operator(name, args, kwargs, result), launches)
        return result

    def _flash(self, is_backward, args, kwargs):
        query, key = args[is_backward:][:2]
        if kwargs.get("seqused_k") is not None:  # a decoding step, whose keys are among the `cache_reads`
            return roofline.Work(roofline.ATTENTION, 0, 2 * roofline.size(query))
        lengths, left = self._lengths[args[7 if is_backward else 4].data_ptr()], kwargs.get("window_size_left")
        return roofline.of_flash(query, key, *lengths, None if left is None else left + 1, is_backward)

    def _charge(self, work, launches):
        self.costs.seconds[work.kind] += work.seconds(self.card) + launches * LAUNCH_SECONDS

    def _counts(self):
        return Counter({name: getattr(self._counters, name) for name, _ in self._counters._fields_})

    def _take_counts(self):
        costs, new = self.costs, self._counts() - self._counted
        self._counted += new
        costs.launches += new["launches"]
        costs.waits += new["waits"]
        costs.seconds += {COMMUNICATION: new["sent_bytes"] / self.card.link, COPIES: new["copied_bytes"] / HOST_LINK}

    def _watch_triton(self):
        @around(CachingAutotuner, "run")
        def compiled_kernel(run, kernel, *args, **kwargs):
            arguments = dict(zip(kernel.triton_meta["signature"], args, strict=False))
            self._charge(roofline.of_triton(arguments), 1)
            return run(kernel, *args, **kwargs)

        @around(JITFunction, "run")
        def written_kernel(run, kernel, *args, **kwargs):
            tensors = roofline.tensors_in((args, kwargs))
            self._charge(roofline.of_triton({str(it.data_ptr()): it for it in tensors}), 1)
            return run(kernel, *args, **kwargs)


def without_cudnn():
    """The mock has no cuDNN, so torch must choose among its own kernels."""
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
