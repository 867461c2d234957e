"""Tercet's CPU matrix kernels for a peer, wherever it multiplies: in layers, in its own head, or in compiled code."""

import torch
from torch import Tensor

from tercet.utils.models import linear


def share_with_this_process() -> torch.library.Library:
    """It lasts as long as what this returns."""
    library, stock = torch.library.Library("aten", "IMPL"), torch.ops.aten
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    mm, addmm, addmm_ = (torch.library.get_kernel(it.default, "CPU") for it in (stock.mm, stock.addmm, stock.addmm_))

    def suits(left: Tensor, right: Tensor) -> bool:
        cheap = left.is_contiguous() or len(left) <= linear.WIDEST_COPY
        return left.dtype == torch.float32 and right.numel() >= linear.FEWEST_WEIGHTS and left.numel() > 0 and cheap

    def product(left: Tensor, right: Tensor) -> Tensor:
        return linear.multiply(left, right.T) if suits(left, right) else mm.call_boxed(keys, left, right)

    def affine(bias: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor:
        if suits(left, right) and bias.shape == right.shape[1:] and set(scales.values()) <= {1}:
            return linear.multiply(left, right.T, bias)
        return addmm.call_boxed(keys, bias, left, right, **scales)

    def accumulate(total: Tensor, left: Tensor, right: Tensor, **scales: float) -> Tensor:
        if suits(left, right) and set(scales.values()) <= {1}:
            return total.add_(linear.multiply(left, right.T))
        return addmm_.call_boxed(keys, total, left, right, **scales)

    if linear.prepare_onednn():
        library.impl("addmm_", accumulate, "CPU")
        for name, kernel in (("mm", product), ("addmm", affine)):
            library.impl(name, kernel, "CPU")
            library.impl(f"{name}.out", lambda *it, out, kernel=kernel, **rest: _into(out, kernel(*it, **rest)), "CPU")
    return library


def _into(out: Tensor, values: Tensor) -> Tensor:
    return out.resize_(values.shape).copy_(values)
