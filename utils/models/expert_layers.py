"""The forward pass of transformers' expert layers on the fast path, registered as one of their implementations.

transformers' own cannot add LoRA without rounding it into the weights. And on most GPUs their grouped matrix product
makes the host wait, which a CUDA graph cannot capture. The layer's own gate and norm still do the arithmetic.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import grouped_mm
from transformers.integrations.moe import ExpertsInterface

from tercet.utils import hardware

STOCK, GROUPED, WITHOUT_WAITS = "grouped_mm", "tercet", "tercet_without_waits"

Product = Callable[[Tensor, Tensor], Tensor]
"""Multiplies each row with its expert's matrix, from a stack of shape [experts, inputs, outputs]."""


class ExpertAdapter(Protocol):
    parameter_name: str

    def added_to(self, outputs: Tensor, inputs: Tensor, product: Product, is_transposed: bool) -> Tensor:
        """The stack's `outputs` with the adapter's added, in fp32."""


def has_expert_layers(body: nn.Module) -> bool:
    """Whether it has any whose implementation can be chosen. transformers gives those this attribute."""
    return any(hasattr(module, "is_transposed") for module in body.modules())


def implementation_for_graphs(gpu: hardware.Gpu, dtype: torch.dtype) -> str:
    """torch has a grouped kernel only for bf16 on some GPUs. Elsewhere it reads the groups' sizes on the host."""
    rows, ends = torch.zeros(16, 16, dtype=dtype, device=gpu.place), torch.full((1,), 16, device=gpu.place).int()

    def multiply() -> None:
        grouped_mm(rows, rows[None], offs=ends)

    try:
        gpu.rehearse(multiply)
    except RuntimeError:
        return WITHOUT_WAITS
    return GROUPED


class _Sorted:
    """A row for each token and chosen expert, in the order of the experts: [tokens * chosen, width]."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self._shape = chosen.shape
        self._experts, self._order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(experts, device=chosen.device)
        self._ends = torch.searchsorted(self._experts, numbers, right=True, out_int32=True)

    def rows(self, states: Tensor) -> Tensor:
        return states[self._order // self._shape[1]]

    def product(self, rows: Tensor, stack: Tensor, is_transposed: bool = True) -> Tensor:
        return _GroupedProduct.apply(rows, stack, is_transposed, self._ends)

    def bias(self, biases: Tensor) -> Tensor:
        return biases[self._experts]

    def by_token(self, rows: Tensor) -> Tensor:
        return torch.empty_like(rows).index_copy_(0, self._order, rows).unflatten(0, self._shape)


class _Copied:
    """Each token and chosen expert is multiplied with a copy of that expert: [tokens * chosen, 1, width]."""

    def __init__(self, chosen: Tensor) -> None:
        self._shape, self._experts = chosen.shape, chosen.flatten()

    def rows(self, states: Tensor) -> Tensor:
        return states.repeat_interleave(self._shape[1], 0)[:, None]

    def product(self, rows: Tensor, stack: Tensor, is_transposed: bool = True) -> Tensor:
        copies = stack[self._experts]
        return rows @ (copies if is_transposed else copies.mT)

    def bias(self, biases: Tensor) -> Tensor:
        return biases[self._experts, None]

    def by_token(self, rows: Tensor) -> Tensor:
        return rows.squeeze(1).unflatten(0, self._shape)


class _Dense:
    """Every token goes through every expert, and only the chosen results are used: [experts, tokens, width].

    A decoding step of many rows reads nearly all experts anyway, and reading them takes most of its time.
    """

    def __init__(self, chosen: Tensor, experts: int) -> None:
        self._chosen, self._count = chosen, experts

    def rows(self, states: Tensor) -> Tensor:
        return states.expand(self._count, -1, -1)

    def product(self, rows: Tensor, stack: Tensor, is_transposed: bool = True) -> Tensor:
        return torch.bmm(rows, stack if is_transposed else stack.mT)

    def bias(self, biases: Tensor) -> Tensor:
        return biases[:, None]

    def by_token(self, rows: Tensor) -> Tensor:
        return rows[self._chosen, torch.arange(len(self._chosen), device=rows.device)[:, None]]


class _GroupedProduct(torch.autograd.Function):
    """It saves the stack itself. torch's own would save a view, which keeps weights alive that ZeRO-3 has released."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, is_transposed: bool, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, stack, ends)
        ctx.is_transposed = is_transposed
        return grouped_mm(rows, stack if is_transposed else stack.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (rows, stack, ends), wanted, gradient = ctx.saved_tensors, ctx.needs_input_grad, gradient.contiguous()
        to_rows = grouped_mm(gradient, stack.mT if ctx.is_transposed else stack, offs=ends) if wanted[0] else None
        left, right = (rows, gradient) if ctx.is_transposed else (gradient, rows)
        return to_rows, grouped_mm(left.T, right, offs=ends) if wanted[1] else None, None, None


def _forward(
    layer: Any,
    layout: _Sorted | _Copied | _Dense,
    states: Tensor,
    chosen: Tensor,
    shares: Tensor,
    adapters: Sequence[ExpertAdapter],
) -> Tensor:
    """[tokens, width] states, and each one's [tokens, chosen] experts and their shares -> [tokens, width]"""

    def project(name: str, rows: Tensor) -> Tensor:
        stack = getattr(layer, name)
        rows = rows.to(stack.dtype)
        outputs = layout.product(rows, stack, layer.is_transposed)
        for adapter in adapters:
            if adapter.parameter_name == name:
                outputs = adapter.added_to(outputs, rows, layout.product, layer.is_transposed)
        return outputs + layout.bias(getattr(layer, f"{name}_bias")) if layer.has_bias else outputs

    inner = project("gate_up_proj" if layer.has_gate else "up_proj", layout.rows(states))
    inner = activation(layer)(inner.flatten(0, -2)).unflatten(0, inner.shape[:-1])
    outputs = layout.by_token(project("down_proj", inner))
    if getattr(layer, "has_post_expert_norm", False):
        outputs = layer._apply_post_expert_norm(outputs.flatten(0, 1), chosen.flatten()).view_as(outputs)
    return (outputs * shares[..., None]).sum(1).to(states.dtype)


def activation(layer: Any) -> Callable[[Tensor], Tensor]:
    """What an expert layer does between its two products."""
    return layer._apply_gate if layer.has_gate else layer.act_fn


def _grouped(
    layer: Any, states: Tensor, chosen: Tensor, shares: Tensor, adapters: Sequence[ExpertAdapter] = ()
) -> Tensor:
    return _forward(layer, _Sorted(chosen, layer.num_experts), states, chosen, shares, adapters)


def _without_waits(
    layer: Any, states: Tensor, chosen: Tensor, shares: Tensor, adapters: Sequence[ExpertAdapter] = ()
) -> Tensor:
    copies_are_cheaper = 3 * chosen.numel() < layer.num_experts  # a copy is read, written and read again
    layout = _Copied(chosen) if copies_are_cheaper else _Dense(chosen, layer.num_experts)
    return _forward(layer, layout, states, chosen, shares, adapters)


ExpertsInterface.register(GROUPED, _grouped)
ExpertsInterface.register(WITHOUT_WAITS, _without_waits)
