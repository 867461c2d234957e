"""Whether a run fits, and if not, the fewest flags with which it should."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tercet.utils.hardware import GIB
from tercet.utils.run.memory.estimate import estimate, peak
from tercet.utils.run.memory.load import Load

LORA_RANK = 16
SMALL_BUDGET = 2048


@dataclass(frozen=True)
class Economy:
    flags: dict[str, object]  # True is a switch
    apply: Callable[[Load], Load]


def in_words(load: Load) -> list[str]:
    parts = estimate(load)
    detail = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
    lines = [f"Estimated memory per GPU: {peak(load) / GIB:.1f} of {load.capacity / GIB:.0f} GiB ({detail})"]
    if not fits(load):
        flags = flags_that_fit(load)
        advice = f"It should with: {flags}" if flags else _last_resort(load)
        lines.append(f"  That does not fit with room to spare ({load.usable / GIB:.1f} GiB are usable). {advice}")
    return lines


def fits(load: Load) -> bool:
    return peak(load) <= load.usable


def flags_that_fit(load: Load) -> str | None:
    """Take economies until the run fits, then give back each that the later ones made needless."""
    taken: list[Economy] = []
    for economy in _economies(load):
        taken.append(economy)
        if fits(_with(taken, load)):
            break
    else:
        return None
    for economy in taken[-2::-1]:
        others = [other for other in taken if other is not economy]
        if fits(_with(others, load)):
            taken = others
    flags = {name: value for economy in taken for name, value in economy.flags.items()}
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in flags.items())


def _last_resort(load: Load) -> str:
    smallest = estimate(_with(list(_economies(load)), load))
    if smallest.get("generation", 0) > load.usable / 2:
        if load.models["actor"].anatomy.packs:
            return "The cache cannot hold even one answer at its limit: lower --max_answer_seq_len."
        return "One prompt's answers are too many or too long: lower --num_generations or --max_answer_seq_len."
    if smallest["gradients and activations"] > load.usable / 2 and load.ranks > 1:
        return "The longest rows are too long: lower the length limits."
    return "Use more GPUs (--num_gpus, --hostfile)."


def _with(economies: Sequence[Economy], load: Load) -> Load:
    for economy in economies:
        load = economy.apply(load)
    return load


def _economies(load: Load) -> Iterator[Economy]:
    """The cheapest first. Only the last changes the result."""
    fewer = list(_fewer_answers(load))
    # While the cache is the largest part, it is what does not fit.
    while fewer and _largest_part(load) == "generation":
        yield (economy := fewer.pop(0))
        load = economy.apply(load)
    yield _for_trained_models(load, "gradient_checkpointing", True)
    if load.ranks > 1:
        yield from (_for_trained_models(load, "zero_stage", stage) for stage in (2, 3))
    if load.token_budget > SMALL_BUDGET:
        yield Economy({"max_tokens_per_batch": SMALL_BUDGET}, partial(replace, token_budget=SMALL_BUDGET))
    yield from fewer
    yield Economy({"offload": True}, _offloaded)
    yield _for_trained_models(load, "zero_stage", 3)
    yield _for_trained_models(load, "lora_dim", LORA_RANK)


def _largest_part(load: Load) -> str:
    parts = estimate(load)
    return max(parts, key=parts.__getitem__)


def _fewer_answers(load: Load) -> Iterator[Economy]:
    """The same iteration and updates, in more and smaller generation batches. Tercet's sampler needs no such help."""
    if (generation := load.generation) is None or load.models["actor"].anatomy.packs:
        return
    total = generation.prompts * generation.batches
    for prompts in (count for count in range(generation.prompts - 1, 0, -1) if total % count == 0):
        flags: dict[str, object] = {
            "per_device_generation_batch_size": prompts,
            "generation_batches": total // prompts,
            "per_device_training_batch_size": load.micro_batch_rows,
        }
        smaller = replace(generation, prompts=prompts, batches=total // prompts)
        yield Economy(flags, partial(replace, generation=smaller))


def _for_trained_models(load: Load, name: str, value: Any) -> Economy:
    """Raise an option wherever it is lower. A LoRA rank that is already set stays."""
    least = value if name == "zero_stage" else 1
    prefixes = [
        it.options.prefix for it in load.models.values() if it.options.trained and vars(it.options)[name] < least
    ]

    def apply(load: Load) -> Load:
        models = {}
        for role, model in load.models.items():
            options, frozen_follows = model.options, (name, value) == ("zero_stage", 3)
            if options.prefix in prefixes and (options.trained or frozen_follows):
                options = replace(options, **{name: value})
            # Under LoRA, the reference is the policy without its adapters.
            if not (role == "reference" and name == "lora_dim" and options.prefix in prefixes):
                models[role] = replace(model, options=options)
        return replace(load, models=models)

    return Economy({prefix + name: value for prefix in prefixes}, apply)


def _offloaded(load: Load) -> Load:
    models = {
        name: replace(it, options=it.options.offloaded()) for name, it in load.models.items() if it.options.trained
    }
    return replace(load, models=load.models | models)
