"""A model's part in a run: which weights, behind which network, held how."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from tercet.utils.config import ModelOptions
from tercet.utils.contract import Contract
from tercet.utils.models.linear import use_onednn
from tercet.utils.models.loading import Head, build_model, load_model
from tercet.utils.models.logits import keep_logits_unrounded
from tercet.utils.models.lora import adapted_layers, add_adapters
from tercet.utils.models.networks import Network
from tercet.utils.models.spec import ModelSpec


@dataclass(frozen=True)
class Census:
    """Parameter counts."""

    total: int
    trained: int
    body: int  # those that every token multiplies with
    head: int  # those that only predicted tokens do


@dataclass(frozen=True)
class Role:
    spec: ModelSpec
    kind: type[Network]
    head: Head
    contract: Contract | None
    options: ModelOptions
    dtype: torch.dtype

    def load(self, seed: int) -> Network:
        """The whole network on the CPU. Fresh weights are the same on every rank."""
        torch.manual_seed(seed)
        model = load_model(self.spec, self.head, self.dtype, self.contract, self.options.dropout)
        use_onednn(model)
        network = self.kind(model)
        if self.options.lora_dim and self.contract:
            network.adapter = add_adapters(model, self.options, self.contract)
        keep_logits_unrounded(model)
        if self.options.gradient_checkpointing:
            enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # renamed
            enable()
            model.disable_input_require_grads()  # only the reentrant kind needs it
        return network.eval() if self.options.trained else network.eval().requires_grad_(False)

    @cached_property
    def census(self) -> Census:
        """Counted on the bare architecture, which also proves that it can take this role."""
        with torch.device("meta"):
            model: Any = build_model(self.spec, self.head)
        total = sum(weight.numel() for weight in model.parameters())
        trained = total if self.options.trained else 0
        if self.options.lora_dim:
            layers = adapted_layers(model, self.options).values()
            trained = self.options.lora_dim * sum(sum(layer.get_parameter("weight").shape) for layer in layers)
        output = model.get_output_embeddings()
        tables = {id(it.weight): it.weight.numel() for it in model.modules() if isinstance(it, torch.nn.Embedding)}
        tables |= {id(output.weight): output.weight.numel()} if output else {}
        return Census(total, trained, total - sum(tables.values()), output.weight.numel() if output else 0)
