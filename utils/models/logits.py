"""Logits in fp32 from a half-precision output layer.

Rounded to bf16, a logit near 20 is off by up to 0.06 nats, and GPT-2's, which lie near -100, by up to 0.25.
The sampler, the trainer and the reference would each round their own way, and that noise would count as KL.
"""

from typing import Any

import torch
from torch import Tensor, nn

_replaced: list[Any] = []


def keep_logits_unrounded(model: Any) -> None:
    """Swap `linear` while the output layer runs. That layer may be peft's, and ZeRO-3 has a `linear` of its own."""
    if (layer := model.get_output_embeddings()) is not None and model.dtype != torch.float32:
        layer.register_forward_pre_hook(_swap)
        layer.register_forward_hook(_restore, always_call=True)


def _swap(*_: object) -> None:
    _replaced.append(nn.functional.linear)
    vars(nn.functional)["linear"] = _linear


def _restore(*_: object) -> None:
    vars(nn.functional)["linear"] = _replaced.pop()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    logits = _Product.apply(input.flatten(0, -2), weight).unflatten(0, input.shape[:-1])
    return logits if bias is None else logits + bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(states, weight)
        if states.is_cuda:  # the same kernel, writing out the fp32 sums that it has anyway
            return torch.mm(states, weight.T, out_dtype=torch.float32)
        rounded = states @ weight.T  # the CPU has no such kernel, but a second product finds what rounding lost
        return rounded.float().add_(torch.addmm(rounded, states, weight.T, beta=-1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (states, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        gradient = gradient.to(states.dtype)
        return gradient @ weight if wanted[0] else None, gradient.T @ states if wanted[1] else None
