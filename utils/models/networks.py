"""The modules that engines hold. Each wraps a stock model and maps a `Batch` to the numbers that a stage needs.

On the fast path the model sees one packed row. On the plain path it sees a right-padded batch, as in transformers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from tercet.utils import distributed, hardware
from tercet.utils.batch import Batch, Ints, Sample, pad, upload
from tercet.utils.models import attention, expert_layers, head
from tercet.utils.models.attention import Attention, Packed
from tercet.utils.models.boundaries import Boundaries
from tercet.utils.models.chunks import Chunk, chunk_count, in_chunks
from tercet.utils.models.experts import balancing_weight
from tercet.utils.models.head import Distribution, LogitCurve
from tercet.utils.models.loading import body_of
from tercet.utils.models.lora import Adapter


@dataclass(frozen=True)
class Capabilities:
    """What the start-up check has found that a network can do."""

    packs: bool = False  # run samples end to end, without padding
    shares_prefix: bool = False  # compute once what neighbouring samples start with
    decodes: bool = False  # generate with Tercet's sampler
    captures: bool = False  # have that sampler's steps replayed as graphs
    pads: bool = True  # on the plain path: run samples side by side
    pads_prompts: bool = True  # and generate so


@dataclass(frozen=True)
class Feed:
    """Packed tokens, of which some are read."""

    input_ids: Tensor  # [T]
    positions: Tensor  # [T]
    attention: Attention
    read: Tensor | None = None  # [n] indices into the T; None for all
    lengths: Ints | None = None  # [T] of each token's sequence, which long-context rotary frequencies go by


class Network(nn.Module):
    per_token = True  # the output has an entry for each masked token, or else for each sample
    packable = True

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.can = model, Capabilities()
        self.adapter: Adapter | None = None
        self.sharded = False  # under ZeRO-3, all ranks must call the same modules equally often
        self.answer_room = 0  # in step 3, a sequence counts as its prompt and this many tokens, from its first token on
        self.balancing_weight = balancing_weight(model.config) if self.packable else 0.0
        self.router_logits: list[Tensor] | None = None  # if it is a list, a pass puts each layer's [K, experts] there
        self._body = (body_of(model),)  # in a tuple, or it would be listed twice
        self.boundaries = Boundaries(self.body if self.packable else nn.Module())
        self._plain_attention = model.config.get_text_config()._attn_implementation
        self._has_expert_layers = self.packable and expert_layers.has_expert_layers(self.body)
        self._use_experts(expert_layers.STOCK)

    @property
    def body(self) -> Any:
        return self._body[0]

    @property
    def is_fast(self) -> bool:
        return self.can.packs and self.can.decodes

    def enable(self, capabilities: Capabilities) -> None:
        self.can = capabilities
        self.boundaries.now.clear()
        if self.packable:
            self.body.set_attn_implementation(attention.NAME if capabilities.packs else self._plain_attention)
        self._use_experts(expert_layers.GROUPED if capabilities.packs else expert_layers.STOCK)

    @contextmanager
    def for_graphs(self, gpu: hardware.Gpu) -> Iterator[None]:
        """Inside, expert layers run in a way that a CUDA graph can capture on this GPU."""
        if self._has_expert_layers:
            self._use_experts(expert_layers.implementation_for_graphs(gpu, self.model.dtype))
        try:
            yield
        finally:
            self._use_experts(expert_layers.GROUPED)

    @contextmanager
    def plainly(self) -> Iterator[None]:
        capabilities = self.can
        self.enable(replace(capabilities, packs=False))
        try:
            yield
        finally:
            self.enable(capabilities)

    def take_path_of(self, other: Self) -> None:
        """For a copy: take over what the start-up check found."""
        self.enable(other.can)
        self.answer_room = other.answer_room

    def pack(self, samples: Sequence[Sample]) -> Batch:
        return Batch.pack(samples, distributed.device(), share=self.can.shares_prefix)

    def states(self, batch: Batch, where: Tensor) -> Tensor:
        """The body's output at some of the batch's K tokens."""
        if not self.can.packs:
            return self.padded_outputs(self.body, batch, where)
        assert self.can.shares_prefix or len(batch.sources) == len(batch.input_ids)
        return self.packed_states(self.feed(batch, where), batch.sources)

    def packed_states(self, feed: Feed, sources: Tensor | None = None) -> Tensor:
        now = self.boundaries.now
        now.attention, now.positions, now.lengths, now.calls = feed.attention, feed.positions, feed.lengths, 0
        inputs = {"input_ids": feed.input_ids[None], "position_ids": feed.positions[None]}
        states = self._outputs(self.body, inputs, sources)
        return states if feed.read is None else states.index_select(0, feed.read)

    def feed(self, batch: Batch, where: Tensor) -> Feed:
        lengths = self._lengths(batch).repeat(batch.own_lengths)
        return Feed(batch.input_ids, batch.positions, Packed(batch, self.sharded), batch.sources[where], lengths)

    def padded_outputs(self, module: Any, batch: Batch, where: Tensor) -> Tensor:
        lengths, count, outputs = self._lengths(batch), len(batch.samples), []
        size = count if self.can.pads else 1
        passes = distributed.largest(count) if self.sharded and not self.can.pads else count // size
        for start in range(0, passes * size, size):
            rows = np.arange(start, start + size) % count  # a rank that has fewer samples runs some again
            ids, real = pad([batch.samples[row].ids for row in rows.tolist()], batch.input_ids.device)
            places = np.flatnonzero(np.arange(ids.shape[1]) < np.array(batch.lengths)[rows, None])
            tokens = upload(places, ids.device)
            self.boundaries.now.lengths = np.broadcast_to(lengths[rows, None], ids.shape)
            found = self._outputs(module, {"input_ids": ids, "attention_mask": real.long()}, tokens)
            if self.can.pads:
                return found.index_select(0, tokens[where])
            outputs.append(found)
        return torch.cat(outputs).index_select(0, where)

    def _outputs(self, module: Any, inputs: dict[str, Any], tokens: Tensor | None) -> Tensor:
        """[rows * length, width]. `tokens` are where the batch's K lie in that."""
        routes = {"output_router_logits": self.router_logits is not None} if self.balancing_weight else {}
        try:
            output = module(**inputs, **routes, use_cache=False)
        finally:
            if not torch.is_grad_enabled():
                self.boundaries.now.clear()
        if self.router_logits is not None:
            self.router_logits += [it.reshape(-1, it.shape[-1])[tokens] for it in output.router_logits]
        return (output.logits if "logits" in output else output[0]).flatten(0, 1)

    def _use_experts(self, implementation: str) -> None:
        if self._has_expert_layers:
            self.body.set_experts_implementation(implementation)

    def _lengths(self, batch: Batch) -> Ints:
        if not self.answer_room or self.boundaries.rope_switch is None:
            return np.array(batch.lengths)
        return np.array([max(len(it), len(it.prompt) + self.answer_room) for it in batch.samples])


class Policy(Network):
    """A causal language model: [M] log-probabilities of the masked tokens."""

    distribution = Distribution()
    curve: LogitCurve | None = None  # None if only the model's own forward pass gives its logits
    slopes: Chunk | None = None  # set while the loss is a sum over tokens

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        layer = model.get_output_embeddings()
        self.rows = getattr(layer, "out_features", None) or model.config.get_text_config().vocab_size  # without padding

    def forward(self, batch: Batch | Feed, distribution: Distribution | None = None) -> Tensor:
        layer, curve, given = self.model.get_output_embeddings(), self.curve, distribution or self.distribution
        if isinstance(batch, Feed):
            assert curve is not None
            return curve(layer(self.packed_states(batch)))
        own, targets = replace(given, vocabulary=min(given.vocabulary or self.rows, self.rows)), batch.targets
        if curve is None:
            return head.log_probs(self.padded_outputs(self.model, batch, batch.before), targets, own)

        def finish(logits: Tensor, span: slice) -> Tensor:
            return head.log_probs(curve(logits), targets[span], own)

        states = self.states(batch, batch.before)
        return in_chunks(layer, states, chunk_count(len(targets), self.rows), finish, self.slopes)

    def take_path_of(self, other: Self) -> None:
        super().take_path_of(other)
        self.curve = other.curve


class Scorer(Network):
    """A causal model with a linear head: [N, labels] scores at each sample's last token."""

    per_token = False

    def forward(self, batch: Batch) -> Tensor:
        return self.model.score(self.states(batch, batch.last)).float()


class Critic(Scorer):
    """[M] values, each read just before its token is chosen."""

    per_token = True

    def forward(self, batch: Batch) -> Tensor:
        return self.model.score(self.states(batch, batch.before)).float().squeeze(1)


class Classifier(Network):
    """Any other sequence classifier: [N, labels]. A sample's mask holds its token types."""

    per_token = False
    packable = False

    def forward(self, batch: Batch) -> Tensor:
        device = batch.input_ids.device
        ids, real = pad([sample.ids for sample in batch.samples], device, self.model.config.pad_token_id or 0)
        inputs = {"input_ids": ids, "attention_mask": real.long()}
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = pad([sample.mask.astype(int) for sample in batch.samples], device)[0]
        return self.model(**inputs).logits.float()


class Seq2Seq(Network):
    """An encoder-decoder model: [M] log-probabilities of each sample's masked part, given its unmasked part."""

    packable = False

    def forward(self, batch: Batch) -> Tensor:
        device = batch.input_ids.device
        sources = [sample.ids[~sample.mask] for sample in batch.samples]
        ids, real = pad(sources, device, self.model.config.pad_token_id)
        labels, wanted = pad([sample.answer for sample in batch.samples], device, -100)
        logits = self.model(
            input_ids=ids,
            attention_mask=real.long(),
            decoder_input_ids=self.model.prepare_decoder_input_ids_from_labels(labels),
            use_cache=False,
        ).logits
        logits = logits.flatten(0, 1).index_select(0, torch.nonzero(wanted.flatten()).squeeze(1))
        return head.log_probs(logits, batch.targets, Distribution())
