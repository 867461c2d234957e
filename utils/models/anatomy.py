"""The sizes of a network's parts, from which its memory and arithmetic follow."""

import math
from functools import cached_property

from torch import nn

from tercet.utils.models import four_bit
from tercet.utils.models.attention import Layer
from tercet.utils.models.experts import ExpertSizes, expert_weights
from tercet.utils.models.lora import adapted_weights
from tercet.utils.models.networks import Network
from tercet.utils.models.tensor_parallel import Split
from tercet.utils.models.verify import foreseen_attention, hoped_for
from tercet.utils.options.flags import ModelOptions


class Anatomy:
    def __init__(self, network: Network) -> None:
        """`network` needs no weights."""
        self._network, model = network, network.model
        self.config = model.config.get_text_config()
        self.own_attention = self.config._attn_implementation
        output = model.get_output_embeddings()
        text = network.body if network.packable else model
        tables = {it.weight for it in text.modules() if it is output or isinstance(it, nn.Embedding)}
        chosen = getattr(self.config, "num_experts_per_tok", None) or getattr(self.config, "top_k_experts", None) or 1
        self.experts_per_token = chosen if isinstance(chosen, int) else max(chosen)
        unvisited = sum(weight[self.experts_per_token :].numel() for weight in expert_weights(text).values())
        self.total = sum(weight.numel() for weight in model.parameters())
        self._trainable = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        # What a token multiplies with, and what only a predicted token does.
        self.body = sum(weight.numel() for weight in text.parameters() if weight not in tables) - unvisited
        self.head = output.weight.numel() if output else 0
        self.largest = max(weight.numel() for weight in model.parameters())
        self.vocabulary = len(output.weight) if output else 0

    def trained(self, options: ModelOptions) -> int:
        if not options.lora_dim:
            return self._trainable * options.trained
        shapes = (weight.shape for weight in adapted_weights(self._network.model, options).values())
        return options.lora_dim * sum(math.prod(shape[:-2]) * sum(shape[-2:]) for shape in shapes)

    @cached_property
    def quantisable(self) -> int:
        return sum(layer.weight.numel() for layer in four_bit.quantisable(self._network.body).values())

    @cached_property
    def largest_quantisable(self) -> int:
        return max((layer.weight.numel() for layer in four_bit.quantisable(self._network.body).values()), default=0)

    @cached_property
    def split(self) -> Split:
        return Split.of(self._network)

    @property
    def packs(self) -> bool:
        return self._foreseen is not None

    @property
    def shares_prefixes(self) -> bool:
        return self.packs and hoped_for(self._network).shares_prefix

    @property
    def writes_scores(self) -> bool:
        """Whether some layer on the fast path needs attention scores that no fused kernel gives."""
        return any(layer.needs_scores for layer in self._foreseen or ())

    @cached_property
    def experts(self) -> ExpertSizes:
        return ExpertSizes.of(self._network.body, self.config.hidden_size, self.experts_per_token)

    @cached_property
    def _foreseen(self) -> list[Layer] | None:
        return foreseen_attention(self._network)

    @property
    def is_recurrent(self) -> bool:
        return bool(self._network.boundaries.recurrent_layers)

    @cached_property
    def heads(self) -> int:
        """In all layers together, as are the three figures below."""
        return sum(heads for heads, _, _ in self._attention)

    @cached_property
    def queries(self) -> int:
        """A token's values that are queries."""
        return sum(heads * size for heads, _, size in self._attention)

    @cached_property
    def keys(self) -> int:
        return sum(key_heads * size for _, key_heads, size in self._attention)

    @cached_property
    def normalised(self) -> dict[bool, float]:
        """A token's values that pass through norms, by whether the norm is torch's own, which is one kernel."""
        widths = {True: 0.0, False: 0.0}
        each_head = (self.queries + self.keys) / 2 / len(self._attention)
        for module in self._network.body.modules():
            if "Norm" in type(module).__name__ and (weight := getattr(module, "weight", None)) is not None:
                per_head = weight.numel() == self._attention[0][2] != self.config.hidden_size
                widths[isinstance(module, nn.LayerNorm | nn.RMSNorm)] += each_head if per_head else weight.numel()
        return widths

    @cached_property
    def _attention(self) -> list[tuple[int, int, int]]:
        """Each layer's query heads, key heads and head size."""
        return [
            (
                heads := getattr(layer, "num_attention_heads", 1),
                getattr(layer, "num_key_value_heads", None) or heads,
                getattr(layer, "head_dim", None) or layer.hidden_size // heads,
            )
            for layer in self.config.per_layer_config
        ] or [(1, 1, self.config.hidden_size)]
