"""Weights without values: large CPU tensors are never computed, and their files are sparse.

A model of any size then loads, merges and exports in seconds, and takes neither memory nor disk.
"""

import json
import math
from functools import partialmethod
from pathlib import Path

import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tercet.utils.engine import trainer
from tercet.utils.models import loading, spec
from tercet.utils.storage import shards
from tests.nullgpu.patching import replace
from tests.nullgpu.roofline import tensors_in

LARGE = 2**18  # elements
SKIPPED = ("aten", "bitsandbytes")  # namespaces of operators
COST_NOTHING = ("empty", "_unsafe_view", "is_pinned")  # in their names
DTYPE_NAMES = {
    **{torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16", torch.float64: "F64"},
    **{torch.uint8: "U8", torch.int32: "I32", torch.int64: "I64", torch.bool: "BOOL"},
}


class SkippingLargeCpuOperators(TorchDispatchMode):
    """Such an operator only allocates its result. The system gives memory to pages once they are written."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not _is_large_cpu_arithmetic(operator, args, kwargs):
            return operator(*args, **kwargs)
        if "pin_memory" in operator.__name__:
            return torch.empty_strided(args[0].shape, args[0].stride(), dtype=args[0].dtype, pin_memory=True)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0]) if operator._schema.returns else None
        args, kwargs = tree_map_only(torch.Tensor, lambda it: _like(it, "meta"), (args, kwargs))
        elsewhere = {"device": torch.device("meta"), "generator": None, "pin_memory": None}
        result = operator(*args, **{name: elsewhere.get(name, value) for name, value in kwargs.items()})
        return tree_map_only(torch.Tensor, lambda it: _like(it, "cpu") if it.numel() >= LARGE else _zeros(it), result)


def _is_large_cpu_arithmetic(operator, args, kwargs):
    if not args or getattr(args[0], "is_cuda", False) or operator.namespace not in SKIPPED or operator.is_view:
        return False
    if torch.Tag.inplace_view in operator.tags or any(word in operator.__name__ for word in COST_NOTHING):
        return False
    tensors = tensors_in(args)
    if torch.device(kwargs.get("device") or "cpu").type != "cpu" or not all(it.is_cpu for it in tensors):
        return False
    shapes = [it.shape for it in tensors] or [it for it in args if isinstance(it, list)]  # a factory has no tensors
    return any(math.prod(shape) >= LARGE for shape in shapes)


def _like(tensor, device):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _zeros(tensor):
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def save_sparse(tensors, filename, metadata=None):
    """A valid safetensors file in which every value is zero, and only the header is on the disk."""
    header, end = {"__metadata__": metadata} if metadata else {}, 0
    for name, tensor in tensors.items():
        place = [end, end + tensor.nbytes]
        header[name], end = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": place}, place[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(filename).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def install():
    """Returns the mode under which the command is to run."""
    import peft.peft_model  # noqa: F401 (so that its name for `save_file` is replaced too)

    replace(spec, "_holds_weights", lambda _: True)
    replace(loading, "_pretrained", lambda spec, head, dtype, dropout: loading.build_model(spec, head, dropout, dtype))
    replace(trainer, "require_finite", lambda _: None)
    replace(safetensors.torch, "save_file", save_sparse)
    replace(shards, "_file_checksum", lambda file: file.stat().st_size)
    model = transformers.PreTrainedModel  # the original layout would be a copy of every expert
    model.save_pretrained = partialmethod(model.save_pretrained, save_original_format=False)
    return SkippingLargeCpuOperators()
