"""Logits in fp32 from a half-precision output layer.

Rounded to bf16, a logit near 20 is off by up to 0.06 nats, and GPT-2's, which lie near -100, by up to 0.25.
The sampler, the trainer and the reference would each round their own way, and that noise would count as KL.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def keep_logits_unrounded(model: Any) -> None:
    """By hooks, since the output layer may be peft's, which calls `linear` itself."""
    if (layer := model.get_output_embeddings()) is not None and model.dtype != torch.float32:
        layer.register_forward_pre_hook(_enter)
        layer.register_forward_hook(_leave, always_call=True)


class _Unrounded(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_linear if func is nn.functional.linear else func)(*args, **kwargs or {})


_MODE = _Unrounded()


def _enter(*_: object) -> None:
    _MODE.__enter__()


def _leave(*_: object) -> None:
    _MODE.__exit__(None, None, None)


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
