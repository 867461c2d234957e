"""Mixtures of experts: where their weights are, their sizes, and the routers' balancing loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from tercet.utils.models.boundaries import names_used
from tercet.utils.models.expert_layers import activation

USUAL_GATE = 3  # vectors of the inner width that a SwiGLU gate keeps for the backward pass


def expert_weights(body: nn.Module) -> dict[str, nn.Parameter]:
    """The stacks of matrices, one for each expert, that a layer multiplies with all at once."""
    stacked = (
        (name, module)
        for name, module in body.named_modules()
        if hasattr(module, "is_transposed") or "bmm" in names_used(module)
    )
    return {
        f"{name}.{own}": weight
        for name, module in stacked
        for own, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3 and "expert" in name
    }


@dataclass(frozen=True)
class ExpertSizes:
    """For one token, in all expert layers together."""

    weights: int = 0  # that it is multiplied with, if it goes only through its chosen experts
    outer: int = 0  # values that go into experts. As many come out.
    inner: int = 0  # values between the experts' two products
    gate: float = 0.0  # values that their activation functions keep for the backward pass

    @classmethod
    def of(cls, body: nn.Module, width: int, chosen: int) -> Self:
        weights, outer, inner, gate = 0, 0, 0, 0.0
        for name, stack in expert_weights(body).items():
            weights += stack[:chosen].numel()
            if name.endswith(".down_proj"):
                layer, inner_width = body.get_submodule(name.removesuffix(".down_proj")), stack[0].numel() // width
                selects = hasattr(layer, "is_transposed")  # the others, such as Llama 4's, run every expert
                rows = chosen if selects else len(stack)
                outer += rows * width
                inner += rows * inner_width
                gate += rows * (_kept_by_activation(layer, inner_width) if selects else USUAL_GATE * inner_width)
        return cls(weights, outer, inner, gate)


@torch.enable_grad()
def _kept_by_activation(layer: Any, inner_width: int) -> float:
    """The values that it keeps of one row for the backward pass. Views of one tensor count once."""
    kept: list[Tensor] = []
    row = torch.zeros(1, inner_width * (2 if layer.has_gate else 1), requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: row):
        activation(layer)(row)
    return sum({it.untyped_storage().data_ptr(): it.untyped_storage().nbytes() for it in kept}.values()) / row.itemsize


def balancing_weight(config: Any) -> float:
    """0, unless the config asks for that loss."""
    text = config.get_text_config()
    return getattr(text, "router_aux_loss_coef", 0.0) if getattr(text, "output_router_logits", False) else 0.0


def routing(logits: Sequence[Tensor], chosen: int) -> tuple[Tensor, Tensor]:
    """From each layer's [tokens, experts] logits: how often each expert is chosen, and its summed probability."""
    probabilities = torch.cat(list(logits)).float().softmax(-1)
    picks = probabilities.topk(chosen, -1).indices.flatten()
    counts = probabilities.new_zeros(probabilities.shape[1]).index_add_(0, picks, probabilities.new_ones(len(picks)))
    return counts, probabilities.sum(0)


def balancing_loss(counts: Tensor, probabilities: Tensor, chosen: int) -> Tensor:
    """Fedus et al.'s (2021), as transformers has it. With the counts of a whole batch, its parts' losses add up."""
    return len(counts) * (counts * probabilities).sum() / (counts.sum() / chosen).square()
