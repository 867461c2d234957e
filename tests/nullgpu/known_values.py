"""Values for the small tensors of a peer, whose code reads masks and lengths back from the device."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.nullgpu.patching import around
from tests.nullgpu.roofline import tensors_in

MOST_ELEMENTS = 2**20
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


def install():
    """Returns the mode under which the peer is to run."""

    @around(torch, "tensor")
    def by_way_of_the_host(make, *args, device=None, **kwargs):
        """A dispatch mode does not see the upload that this function makes by itself."""
        return make(*args, **kwargs).to(device)

    return KnownValues()


class KnownValues(TorchDispatchMode):
    """An operator whose inputs are all small and known also runs on the CPU, which makes its results known.

    Whatever is uploaded or made from nothing starts as known. Whatever depends on a weight never is.
    """

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.__name__.partition(".")[0]
        inputs = tensors_in((args, kwargs))
        if operator.is_view or "empty" in name or name == "_unsafe_view" or operator.namespace != "aten":
            return operator(*args, **kwargs)
        if name == "copy_" and _values(args[1]) is not None:
            _remember(args[0], args[1].expand_as(args[0]) if args[1].is_cpu else _values(args[1]).expand_as(args[0]))
        if any(_values(it) is None for it in inputs):
            if name in INDEXING:
                args = (args[0], [it for index in args[1] for it in _without_masks(index)], *args[2:])
            return operator(*args, **kwargs)
        if not any(it.is_cuda for it in inputs) and torch.device(kwargs.get("device") or "cpu").type == "cpu":
            return operator(*args, **kwargs)
        sized_by_values = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(operator.tags)
        result = None if sized_by_values or name in INDEXING else operator(*args, **kwargs)
        if any(it.numel() > MOST_ELEMENTS for it in tensors_in(result)):
            return result
        args_here, kwargs_here = tree_map_only(torch.Tensor, _values, (args, kwargs))
        values = operator(*args_here, **kwargs_here | ({"device": "cpu"} if "device" in kwargs else {}))
        if operator._schema.is_mutable:
            return args[0] if result is None and operator._schema.returns else result
        if result is None:
            result = tree_map_only(torch.Tensor, torch.Tensor.cuda, values)
        for tensor, own in zip(tensors_in(result), tensors_in(values), strict=True):
            if tensor.shape == own.shape:  # an operator's workspace may differ between devices
                _remember(tensor, own)
        return result


def _values(tensor):
    """A CPU tensor, or None if they are not known."""
    if not tensor.is_cuda:
        return tensor
    if (storage := getattr(tensor.untyped_storage(), "known_values", None)) is None:
        return None
    return torch.empty(0, dtype=tensor.dtype).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _remember(tensor, values):
    if tensor.numel() > MOST_ELEMENTS:
        return
    if tensor.is_cuda and _values(tensor) is None:
        tensor.untyped_storage().known_values = torch.UntypedStorage(tensor.untyped_storage().nbytes()).fill_(0)
    _values(tensor).copy_(values)


def _without_masks(index):
    """torch would count a mask's ones on the device."""
    if index is None or index.dtype != torch.bool or _values(index) is None:
        return [index]
    return [it.cuda() for it in _values(index).nonzero(as_tuple=True)]
