"""The arithmetic and memory traffic of one operator, from its tensors' shapes."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

PRODUCTS, ATTENTION, OTHER = "matrix products", "attention", "other operators"
BACKWARD_OVER_FORWARD = 2.5  # for attention, whose backward pass computes the scores again

GATHERS = {"index", "index_select", "gather", "embedding"}
SCATTERS = {"index_put_", "_index_put_impl_", "index_copy_", "index_add_", "scatter_", "scatter_add_"}
OVERWRITES = {"copy_", "fill_", "zero_"}


@dataclass(frozen=True)
class Work:
    kind: str
    flops: float
    moved_bytes: float

    def seconds(self, card):
        """The longer of its arithmetic and its memory traffic."""
        speed = card.attention_flops if self.kind == ATTENTION else card.product_flops
        return max(self.flops / speed, self.moved_bytes / card.bandwidth)


def size(tensor):
    """In bytes. What is broadcast is read once."""
    return tensor.element_size() * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def of_operator(name, args, kwargs, result):
    inputs = tensors_in((args, {key: value for key, value in kwargs.items() if key != "out"}))
    outputs = tensors_in(result)
    moved = sum(size(it) for it in inputs + outputs if it.is_cuda)
    if name in ("mm", "addmm", "addmm_", "bmm", "baddbmm"):
        left, right = inputs[-2:]
        return Work(PRODUCTS, 2 * left.numel() * right.shape[-1], moved)
    if name == "_grouped_mm":
        left, right = inputs[:2]
        # A few rows reach only some of the experts, which are taken to be equally popular.
        unread = size(right) * (1 - 1 / len(right)) ** len(left) if right.ndim == 3 else 0
        return Work(PRODUCTS, 2 * left.numel() * right.shape[-1], moved - unread)
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("backward")
        query, key = inputs[is_backward:][:2]
        is_causal = any(it is True for it in (args[-2:] if is_backward else args[-1:]))
        flops = 4 * query.numel() * key.shape[-2] / (2 if is_causal else 1)
        return Work(ATTENTION, flops * (BACKWARD_OVER_FORWARD if is_backward else 1), moved)
    if name in GATHERS or name.endswith("_like") or name.startswith("new_"):
        moved = size(outputs[0]) * (2 if name in GATHERS else 1)
    elif name in SCATTERS:
        moved = 2 * size(inputs[-1])
    elif name in OVERWRITES:
        moved -= size(inputs[0]) * inputs[0].is_cuda
    elif name == "_fused_adamw_":  # reads weights, gradients and two moments, and writes all but the gradients
        moved = 7 * sum(map(size, args[0]))
    return Work(OTHER, 0, moved)


def of_flash(query, key, query_lengths, key_lengths, window, is_backward):
    """Causal attention over packed sequences, each of whose queries are its last tokens."""

    def pairs(lengths):
        reach = np.minimum(lengths, window or lengths)
        return (reach * (reach + 1) / 2 + (lengths - reach) * reach).sum()

    keys, queries = np.array(key_lengths), np.array(query_lengths)
    flops = 4 * (pairs(keys) - pairs(keys - queries)) * query[0].numel()
    moved = 2 * (size(query) + size(key))
    return Work(ATTENTION, flops * BACKWARD_OVER_FORWARD, 2 * moved) if is_backward else Work(ATTENTION, flops, moved)


def of_triton(arguments):
    """`arguments` are by name. Inductor's say how many elements a kernel visits, which may be few of a large cache."""
    counts = [value for name, value in arguments.items() if name.endswith("numel")]
    visited = math.prod(counts) if counts else math.inf
    return Work(OTHER, 0, sum(min(size(it), visited * it.element_size()) for it in tensors_in(arguments)))
