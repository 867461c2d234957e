"""The bytes on one device at the peak, counted from what torch and DeepSpeed allocate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from tercet.utils import distributed, hardware
from tercet.utils.engine.balancing import token_budget
from tercet.utils.engine.role import Role
from tercet.utils.models.attention import QUERIES_AT_ONCE
from tercet.utils.models.chunks import chunk_count
from tercet.utils.models.four_bit import BYTES_PER_WEIGHT
from tercet.utils.options.flags import JobFlags
from tercet.utils.options.launch import planned_ranks
from tercet.utils.run.memory.lengths import MicroBatch
from tercet.utils.run.memory.load import Load, Model, capacity, usable

FP32 = 4
LIVE_UNDER_ZERO_3 = 1e9  # DeepSpeed's stage3_max_live_parameters
ZERO_BUCKET, PLAIN_BUCKET = 2e8, 5e8  # gradients that are reduced at once
PASSING = "gradients and activations"
CPU_CACHE_SHARE = 0.6  # of the free memory, which on a CPU other programs use too
LOGIT_COPIES = 4  # of a row's logits, while its token is drawn
SCORE_BYTES = 5 * FP32  # for each attention score that is written out, with its copies
MOST_ROWS = 512  # past which a decoding step gains little from more
HELD_OUT_ROWS = 128  # that an evaluation decodes at once, however few answers a step has


@dataclass(frozen=True)
class Gradients:
    """Bytes for each trained parameter."""

    whole: int = 0  # on every rank
    sharded: int = 0
    kept: bool = False  # between updates too
    bucket: int = 0  # for each of those that are being reduced


@dataclass(frozen=True)
class Room:
    """What rollouts get."""

    rows: int  # answers at once
    length: int  # of the longest sequence in any call, or an answer's rounding would depend on the calls before it
    tokens: int  # in the cache
    kept: bool  # whether the cache and any copy of the actor stay while training, so that graphs need no new capture


@dataclass(frozen=True)
class Decoding:
    """The bytes that the sampler takes beside the weights."""

    per_token: float  # that the cache has room for
    step: float  # for a decoding step. CUDA graphs hold on to these between steps.
    reading: float  # for a pass over prompts

    @classmethod
    def of(cls, model: Model, rows: int, tokens_read: int, longest_read: int, team_size: int = 1) -> Self:
        anatomy, layers, cached = model.anatomy, model.anatomy.config.num_hidden_layers, cache_per_token(model)
        # Moving answers within the cache copies one layer's keys or values at a time, and so does attention that
        # writes its scores out.
        passing = (cached / 2 + anatomy.writes_scores * (cached / 2 + anatomy.heads * SCORE_BYTES)) / layers
        reading = tokens_read * _per_token(model, longest_read) / layers * 2 / 3 + _block_of_scores(model, longest_read)
        drawing = rows * anatomy.vocabulary * LOGIT_COPIES * FP32
        return cls((cached + passing) / team_size, drawing + _unpacked_weights(model), reading)

    def tokens_in(self, free: float, on_gpu: bool, training: float = 0.0) -> int:
        """How many the cache may hold. `training` are the bytes that must fit beside it, if it stays."""
        rest = free - self.step - max(self.reading, training)
        return int(rest * (1 if on_gpu else CPU_CACHE_SHARE) / max(self.per_token, 1))


def estimate(load: Load) -> dict[str, float]:
    """By what holds them. Models train one at a time, and not while answers are generated."""
    parts = _without_rollouts(load)
    if load.generation is None:
        return parts
    given = room(load)
    decoding = _decoding(load, given.rows, given.length)
    held = given.tokens * decoding.per_token + decoding.step + load.gathers_actor * load.copy_bytes(load.team_size)
    stays = held if given.kept else 0.0
    if held + decoding.reading > stays + parts[PASSING]:
        return parts | {PASSING: 0.0, "generation": held + decoding.reading}
    return parts | {"generation": stays}


def room(load: Load) -> Room:
    """The cache takes what is free, up to what all answers could need. It has room for at least one at its limit."""
    assert load.generation is not None
    generation, anatomy = load.generation, load.models["actor"].anatomy
    length = max(int(load.lengths.longest.max()), generation.longest_held_out + generation.answer_tokens)
    rows = in_a_step = generation.slots * load.team_size
    if not anatomy.packs:
        return Room(rows, length, rows * length, kept=False)
    if not anatomy.is_recurrent:  # whose state is as large for a short answer as for a long one
        in_a_step = max(rows, min(rows * generation.batches, MOST_ROWS))
        rows = max(in_a_step, min(generation.held_out_answers * load.team_size, HELD_OUT_ROWS))
    parts, decoding = _without_rollouts(load), _decoding(load, rows, length)
    training = parts.pop(PASSING)
    free = load.usable - sum(parts.values()) - load.gathers_actor * load.copy_bytes(load.team_size)
    alone, beside_training = (decoding.tokens_in(free, load.on_gpu, needed) for needed in (0.0, training))
    # Capturing graphs in every iteration costs seconds. Decoding half as many answers at once costs more.
    worth_keeping = beside_training >= max(length, min(alone, in_a_step * length) / 2)
    if load.on_gpu and generation.keeps_cache and load.team_size == 1 and worth_keeping:
        return Room(rows, length, min(beside_training, in_a_step * length), kept=True)
    return Room(rows, length, min(max(alone, length), rows * length), kept=False)


def cache_room(roles: Sequence[Role], flags: JobFlags, rows: int, length: int) -> int:
    """Tokens in the cache of the first of some models, none of which is trained or loaded yet."""
    models, ranks, on_gpu = [Model.of(role) for role in roles], planned_ranks(flags), hardware.current().is_gpu
    free = usable(capacity(flags, distributed.available_memory()), on_gpu) - sum(_weights(it, ranks) for it in models)
    decoding = Decoding.of(models[0], rows, max(token_budget(flags), length), length)
    return max(decoding.tokens_in(free if on_gpu else free / ranks, on_gpu), 1)


def _without_rollouts(load: Load) -> dict[str, float]:
    trained = [model for model in load.models.values() if model.options.trained]
    weights = {name: _weights(model, load.ranks) for name, model in load.models.items()}
    visiting = [weights.pop(name) for name in load.visitors if name in weights]
    averaged = load.models["actor"].trained if load.generation and load.generation.averages_on_device else 0
    on_streams = sum(_on_own_streams(model, load) for model in load.models.values())
    return {
        "weights": sum(weights.values()) + FP32 * averaged / load.ranks,
        "optimizer": sum(_optimizer(model, load.ranks) for model in trained),
        PASSING: max(*(_training(model, load) for model in trained), sum(visiting)) + on_streams,
    }


def peak(load: Load) -> float:
    return sum(estimate(load).values())


def cache_per_token(model: Model) -> int:
    return 2 * model.anatomy.keys * model.size


def _weights(model: Model, ranks: int) -> float:
    if model.options.four_bit:
        return model.anatomy.total * model.size - model.anatomy.quantisable * (model.size - BYTES_PER_WEIGHT)
    if model.options.zero_stage < 3:
        return model.anatomy.total * model.size
    return 0.0 if model.options.offload else model.anatomy.total * model.size / ranks


def _optimizer(model: Model, ranks: int) -> float:
    """Two Adam moments, an fp32 master copy unless the weights serve, and gradient buffers that are never freed."""
    if model.options.offload:
        return 0.0
    state = 3 * FP32 / ranks if model.options.zero_stage else FP32 * (2 + (model.size < FP32))
    return model.trained * state + _gradients(model, ranks, kept=True)


def _layout(model: Model, ranks: int) -> Gradients:
    half, offload = model.size < FP32, model.options.offload
    match model.options.zero_stage:
        case 0:
            return Gradients(whole=FP32, bucket=FP32 * (ranks > 1))
        case 1 if half and not offload:
            return Gradients(whole=FP32 + model.size, kept=True, bucket=FP32)
        case 1:
            return Gradients(whole=FP32, sharded=FP32 * (half or not offload), bucket=FP32 * offload)
        case 2:
            return Gradients(sharded=FP32 * (1 if half else 2 * (not offload)), bucket=FP32 * (1 + half))
    return Gradients(sharded=FP32 * (not offload), kept=True, bucket=3 * FP32)


def _gradients(model: Model, ranks: int, kept: bool) -> float:
    layout = _layout(model, ranks)
    return model.trained * (layout.whole + layout.sharded / ranks) * (layout.kept == kept)


def _training(model: Model, load: Load) -> float:
    anatomy, gradients = model.anatomy, _gradients(model, load.ranks, kept=False)
    # A tensor's gradient is made in the weights' dtype, and then converted. The output layer's is added up first.
    converting = 0 if model.options.lora_dim else anatomy.largest * (model.size + FP32 * (model.size < FP32))
    # The peak is where the backward pass starts or, since gradients come as activations go, where it ends.
    starting = converting * bool(anatomy.head) + max(
        _activations(model, batch) + gradients * (not batch.first) for batch in load.micro_batches(anatomy)
    )
    buffers = 0.0 if _on_own_streams(model, load) else _buffers(model, load)
    return buffers + max(starting, gradients + converting)


def _buffers(model: Model, load: Load) -> float:
    """Bytes for the weights that are gathered, and the gradients that are reduced, at one time."""
    stage = model.options.zero_stage
    gathers = stage == 3 and (load.ranks > 1 or model.options.offload)
    gathered = min(model.anatomy.total, LIVE_UNDER_ZERO_3) * model.size * gathers
    bucket = min(model.trained, ZERO_BUCKET if stage > 1 else PLAIN_BUCKET) * _layout(model, load.ranks).bucket
    return gathered + bucket


def _on_own_streams(model: Model, load: Load) -> float:
    """Bytes that ZeRO-3 gathers and reduces on CUDA streams of this model's own.

    The allocator keeps what a stream has freed for that stream, so no other model's pass can use it.
    """
    if not (model.options.zero_stage == 3 and load.ranks > 1 and load.on_gpu):
        return 0.0
    anatomy = model.anatomy
    gathered = min(anatomy.total, LIVE_UNDER_ZERO_3 + anatomy.largest) * model.size
    reduced = min(model.trained, max(3 * ZERO_BUCKET, anatomy.largest)) * FP32 if model.options.trained else 0
    return gathered + reduced


def _activations(model: Model, batch: MicroBatch) -> float:
    config = model.anatomy.config
    body, logits = batch.tokens * _per_token(model, batch.longest), _logits(model, batch)
    layer, scores = body / config.num_hidden_layers, _block_of_scores(model, batch.longest)
    if not model.options.gradient_checkpointing:
        return body + max(logits, layer / 2 + scores)  # the gradients within one layer
    inputs = batch.tokens * config.num_hidden_layers * config.hidden_size * model.size
    return inputs + max(logits, 1.5 * layer + scores)  # one layer, with its gradients


def _per_token(model: Model, length: int) -> float:
    """Bytes that all layers keep of one token in a sample of this length."""
    anatomy, size = model.anatomy, model.size
    # A gated feed-forward block has three matrices, and keeps four vectors of its inner width.
    dense = (anatomy.body - anatomy.experts.weights) / anatomy.config.hidden_size
    feed_forward = 4 / 3 * (dense - 2 * (anatomy.queries + anatomy.keys))
    # A norm that is written out works on an fp32 copy, and keeps one more for a weight that is trained.
    norms = anatomy.normalised[True] * 2 * size
    norms += anatomy.normalised[False] * (FP32 + size + size * (not model.options.lora_dim))
    # The plain path repeats keys and values for each query head.
    attention = 2 * (anatomy.queries + (anatomy.keys if anatomy.packs else anatomy.queries))
    return size * (max(feed_forward, 0) + attention) + norms + _in_experts(model) + _scores(model, length)


def _in_experts(model: Model) -> float:
    """Bytes that all expert layers keep of one token. Under LoRA, what their products give is in fp32."""
    experts, adapted = model.anatomy.experts, model.options.lora_dim and model.options.lora_on_experts
    inputs, outputs = experts.outer + experts.inner, experts.gate + experts.outer
    return inputs * model.size + outputs * (FP32 if adapted else model.size)


def _block_of_scores(model: Model, length: int) -> float:
    """On the fast path, a layer that no fused kernel serves writes the scores of a few queries at a time."""
    anatomy = model.anatomy
    heads = anatomy.heads / anatomy.config.num_hidden_layers
    return min(QUERIES_AT_ONCE, length) * length * heads * SCORE_BYTES if anatomy.writes_scores else 0.0


def _scores(model: Model, length: int) -> float:
    """Bytes of one token's attention scores in all layers, where attention is not one kernel."""
    anatomy = model.anatomy
    if anatomy.packs or anatomy.own_attention != "eager":
        return 0.0
    capped = bool(getattr(anatomy.config, "attn_logit_softcapping", None))
    return anatomy.heads * length * (FP32 + model.size * (capped + (model.size < FP32)))


def _logits(model: Model, batch: MicroBatch) -> float:
    """One chunk in fp32, and its gradient."""
    vocabulary = model.anatomy.vocabulary
    chunk = batch.predicted * vocabulary / chunk_count(int(batch.predicted), vocabulary)
    capped = bool(getattr(model.anatomy.config, "final_logit_softcapping", None))
    return chunk * (3 * FP32 if capped else FP32 + model.size * (model.size < FP32))


def _decoding(load: Load, rows: int, length: int) -> Decoding:
    assert load.generation is not None
    actor = load.models["actor"]
    if not actor.anatomy.packs:
        prompt = length - load.generation.answer_tokens
        return Decoding.of(actor, rows, rows * prompt, prompt)
    # An answer that has had to wait for room in the cache is read again, with its prompt.
    return Decoding.of(actor, rows, max(min(rows * length, load.token_budget), length), length, load.team_size)


def _unpacked_weights(model: Model) -> float:
    """A four-bit layer is unpacked for each product."""
    return model.anatomy.largest_quantisable * model.size if model.options.four_bit else 0.0
