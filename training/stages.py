"""The stages' flags side by side, since one recipe may serve them all."""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from tercet.training.step1_supervised_finetuning.flags import SFTFlags
from tercet.training.step2_dpo_finetuning.flags import DPOFlags
from tercet.training.step2_reward_model_finetuning.flags import RewardFlags
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.utils.errors import UserError
from tercet.utils.options.flags import Flags, Settings, TrainFlags
from tercet.utils.options.launch import relaunched
from tercet.utils.options.parser import build, gather, names
from tercet.utils.options.recipe import Recipe

F = TypeVar("F", bound=Flags)

KINDS: dict[str, type[TrainFlags]] = {it.stage: it for it in (SFTFlags, RewardFlags, DPOFlags, RLHFFlags)}
OF_STAGES = {name for kind in KINDS.values() for name in names(kind)}
OF_FIRST_MODEL = ("model_name_or_path", "from_scratch")


def parse(kind: type[F], argv: Sequence[str], prog: str) -> F:
    """One command's flags, from its command line and its --config."""
    given, recipe, settings = gather(kind, argv, prog, OF_STAGES)
    if kind in (RewardFlags, DPOFlags) and _starts_elsewhere(given, recipe, getattr(kind, "stage", "")):
        del settings["from_scratch"]
    starts_with_step_1 = "model_name_or_path" in recipe.shared | recipe.sections.get("sft", {})
    if kind is RLHFFlags and starts_with_step_1 and "actor_model_name_or_path" not in settings:
        settings = _earlier_stages(settings) | settings
    return build(kind, settings, prog)


def train(kind: type[TrainFlags], argv: Sequence[str]) -> Path:
    """A stage's command. torch is imported only once the flags are known to be right."""
    flags = parse(kind, argv, f"tercet {kind.stage}")
    if not relaunched(flags, kind.stage, argv):
        from tercet.utils.run import loop

        loop.run(flags, *makers(flags))
    return Path(flags.folder)


def makers(flags: TrainFlags) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Of a stage's plan, and of its task. They are in the `train` module beside its flags."""
    return import_module("..train", type(flags).__module__).MAKERS


def _starts_elsewhere(given: Settings, recipe: Recipe, stage: str) -> bool:
    """Whether the recipe's `from_scratch` is about its first model, and would wipe the one that this stage is given."""
    own = recipe.sections.get(stage, {}) | given
    return "model_name_or_path" in own and "from_scratch" not in own and recipe.shared.keys() >= set(OF_FIRST_MODEL)


def _earlier_stages(settings: Settings) -> Settings:
    """Under a recipe for `tercet run`, step 3 finds the models of steps 1 and 2 beside its own folder."""
    beside = Path(*settings.get("output_dir", ["output/rlhf"])).parent
    if not (beside / "sft/config.json").is_file():
        raise UserError(f"{beside / 'sft'} holds no model. Run step 1 there, or give --actor_model_name_or_path.")
    found = {"actor_model_name_or_path": [str(beside / "sft")]}
    has_rewards = settings.keys() & {
        "reward_model_name_or_path",
        "reward_function",
        "environment",
        "teacher_model_name_or_path",
    }
    return found if has_rewards else found | {"critic_model_name_or_path": [str(beside / "reward")]}
