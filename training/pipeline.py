"""`tercet run`: the three stages, or step 1 and DPO, each starting from what the earlier ones wrote."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from tercet.training.inference.flags import EvaluateFlags
from tercet.training.stages import KINDS, OF_FIRST_MODEL, OF_STAGES, makers
from tercet.training.step1_supervised_finetuning.flags import SFTFlags
from tercet.training.step2_dpo_finetuning.flags import DPOFlags
from tercet.training.step2_reward_model_finetuning.flags import RewardFlags
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.utils.errors import UserError
from tercet.utils.log import say, speaks, warn
from tercet.utils.options.flags import OneModelFlags, Settings, TrainFlags
from tercet.utils.options.launch import relaunched
from tercet.utils.options.parser import build, layered, names, resolve, split
from tercet.utils.options.recipe import Recipe, read_recipe
from tercet.utils.options.stored import EVALUATION, note_stages, policy_in, read_run, run_of

F = TypeVar("F", bound=TrainFlags)
M = TypeVar("M", bound=OneModelFlags)

USAGE = """usage: tercet run [RECIPE] --output_dir FOLDER [flags]

Runs the three stages into FOLDER/sft, FOLDER/reward and FOLDER/rlhf, and writes FOLDER/report.html.
All stages are checked before the first starts. Running it again resumes, and skips what is finished.

  RECIPE               a YAML file, or a bundled one such as quickstart
  --FLAG VALUE         for every stage that has the flag, such as --data_path, --dry_run or --num_gpus
  --STAGE.FLAG VALUE   for one stage, such as --sft.learning_rate 2e-5
  --algorithm dpo      DPO into FOLDER/dpo, in place of steps 2 and 3

Without a recipe, give --model_name_or_path and --data_path.
`tercet sft --help`, `tercet reward --help` and `tercet rlhf --help` list the flags."""

TOKEN_FLAGS = ("add_eot_token", "eot_token", "chat_template", "objective")


@dataclass(frozen=True)
class Stages:
    folder: Path
    sft: SFTFlags
    reward: RewardFlags | None = None  # None if step 3 is given its rewards and critic
    rlhf: RLHFFlags | None = None
    dpo: DPOFlags | None = None

    def __iter__(self) -> Iterator[TrainFlags]:
        return filter(None, (self.sft, self.reward, self.rlhf, self.dpo))


def main(argv: Sequence[str]) -> Path | None:
    if not argv or {"-h", "--help"} & set(argv):
        print(USAGE)
        return None
    stages = read_stages(argv)
    if not relaunched(stages.sft, "run", argv, stages.folder):
        _run(stages)
    return stages.folder


def _run(stages: Stages) -> None:
    from tercet.utils.run import loop

    with loop.joined(*stages):
        stages = _checked(stages)
        if stages.sft.dry_run:
            return
        if loop.retrains(stages.sft):
            _discard_if_all_is_finished(stages)
    if speaks():
        note_stages(stages.folder, [flags.stage for flags in stages])
    for flags in stages:
        loop.run(flags, *makers(flags), alone=False, last=flags is list(stages)[-1])
    if stages.rlhf and (stages.rlhf.eval_fraction or stages.rlhf.eval_data_path) and not stages.sft.from_scratch:
        _compare_with_supplied(stages.sft, stages.rlhf, stages.folder / EVALUATION)
    if speaks():
        from tercet.utils.report.page import show_ending, write_report

        show_ending(stages.folder)
        print(f"Report: {write_report(stages.folder)}")


def _compare_with_supplied(sft: SFTFlags, rlhf: RLHFFlags, folder: Path) -> None:
    """Step 3's verdict is against step 1's model. This one is against the model that the run was given."""
    from tercet.training.inference.evaluating import evaluate

    shared: dict[str, Any] = {
        name: getattr(rlhf, name) for name in names(EvaluateFlags) & names(RLHFFlags) - set(TOKEN_FLAGS)
    }
    shared |= {"output_dir": str(folder), "overwrite": True, "reward_model_name_or_path": rlhf.reward_models}
    shared |= {
        "zero_stage": max(rlhf.actor_zero_stage, rlhf.critic_zero_stage),
        "per_device_generation_batch_size": None,
    }
    models = sft.model_name_or_path, policy_in(rlhf.folder)
    run = read_run(Path(rlhf.folder)).get("id", "")
    try:
        if rlhf.may_have_rewards:
            evaluate(EvaluateFlags(model_name_or_path=models, objective=sft.objective, **shared), run)
    except UserError as error:
        warn(f"The final model is not compared with {models[0]}: {error}")


def read_stages(argv: Sequence[str]) -> Stages:
    has_recipe = not argv[0].startswith("--")
    typed = split(argv[has_recipe:])
    recipe_name = argv[0] if has_recipe else " ".join(typed.pop("config", ()))
    recipe = read_recipe(recipe_name) if recipe_name else Recipe()
    shared, given = (
        resolve(recipe.shared, OF_STAGES),
        resolve({k: v for k, v in typed.items() if "." not in k}, OF_STAGES),
    )
    only_dpo = recipe.sections.keys() - {"sft"} == {"dpo"}
    direct = (shared | given).get("algorithm", ["dpo" if only_dpo else ""]) == ["dpo"]
    used = ("sft", "dpo") if direct else ("sft", "reward", "rlhf")
    if strays := {name.partition(".")[0] for name in typed if "." in name} - set(used):
        raise UserError(f"This run has the stages {', '.join(used)}, not {strays.pop()}. See tercet run --help.")
    if idle := given.keys() - {name for stage in used for name in names(KINDS[stage])} - {"algorithm"}:
        raise UserError(f"--{idle.pop()} is a flag of none of this run's stages: {', '.join(used)}.")
    folder = Path(" ".join((shared | given).get("output_dir", ["output"])))
    origin = run_of(Path(*resumed)) if (resumed := (shared | given).get("resume_from")) else None

    def stage(kind: type[F], inherited: Settings) -> F:
        def common(settings: Settings) -> Settings:
            return {name: it for name, it in settings.items() if kind is SFTFlags or name not in OF_FIRST_MODEL}

        prefix = f"{kind.stage}."
        own = {name.removeprefix(prefix): it for name, it in typed.items() if name.startswith(prefix)}
        settings = inherited | layered(kind, common(shared), recipe.sections.get(kind.stage, {}))
        settings |= layered(kind, common(given), own)
        settings["output_dir"] = [str(folder / kind.stage)]
        if origin and origin["identity"]["stage"] != kind.stage:  # a checkpoint is its own stage's
            del settings["resume_from"]
        for name in {"dump_samples", "tensorboard_path"} & set(shared | given):  # or stages would overwrite each other
            path = Path(*settings[name])
            settings[name] = [str(path.with_stem(f"{path.stem}_{kind.stage}"))]
        return build(kind, settings, f"tercet run ({kind.stage})")

    sft = stage(SFTFlags, {})
    if direct:
        return Stages(folder, sft, dpo=stage(DPOFlags, {"model_name_or_path": [sft.folder]}))
    rlhf = stage(
        RLHFFlags, {"actor_model_name_or_path": [sft.folder], "critic_model_name_or_path": [str(folder / "reward")]}
    )
    if str(folder / "reward") not in rlhf.reward_models:
        return Stages(folder, sft, None, _without_critic(rlhf, str(folder / "reward")))
    reward = stage(RewardFlags, {"model_name_or_path": [sft.folder]})
    if reward.model_name_or_path != sft.folder:
        reward = replace(reward, add_eot_token=sft.add_eot_token, eot_token=reward.eot_token or sft.eot_token)
    return Stages(folder, sft, reward, rlhf)


def _without_critic(flags: RLHFFlags, critic: str) -> RLHFFlags:
    """Have the critic start from the actor instead of this model, and keep the rewards."""
    if flags.critic_model_name_or_path != critic:
        return flags
    return replace(flags, critic_model_name_or_path=None, reward_model_name_or_path=flags.reward_models)


def _checked(stages: Stages) -> Stages:
    """Plan every stage now. The starting model stands in for those that are yet to be trained."""
    from tercet.utils.run import loop, output
    from tercet.utils.storage.ledger import Ledger
    from tercet.utils.tokens.contract import shares_tokens

    sft = stages.sft
    say("Checking all stages")
    plans: list[Any] = [makers(sft)[0](sft)]
    stand_ins = {sft.folder: plans[0].roles["model"].spec}
    inherited = {name: getattr(sft, name) for name in TOKEN_FLAGS if name != "objective" or sft.objective == "text"}

    def inheriting(flags: F) -> F:
        for name, value in inherited.items():
            if name != "objective" and getattr(flags, name) and getattr(flags, name) != value:
                raise UserError(f"--{name} differs between sft and {flags.stage}. Set it once, for all stages.")
        return replace(replace(flags, **inherited), objective=flags.objective or inherited.get("objective"))

    def planned(flags: M) -> Any:
        if flags.model_name_or_path == sft.folder:
            flags = replace(inheriting(flags), model_name_or_path=sft.model_name_or_path, from_scratch=sft.from_scratch)
        return makers(flags)[0](flags)

    if stages.dpo:
        plans.append(planned(stages.dpo))
    if (reward := stages.reward) and stages.rlhf:
        plans.append(planned(reward))
        scorer = plans[-1].roles["model"].spec
        config = copy.deepcopy(scorer.config)
        config.architectures, config.num_labels = ["ForSequenceClassification"], 1
        stand_ins[reward.folder] = replace(scorer, config=config, from_scratch=False)
        if not shares_tokens(plans[0].contract, plans[1].contract):  # it can give rewards, but not start the critic
            stages = replace(stages, rlhf=_without_critic(stages.rlhf, reward.folder))
    if stages.rlhf:
        plans.append(makers(stages.rlhf)[0](inheriting(stages.rlhf), stand_ins))
    for plan in plans:
        loop.check(plan, show=sft.dry_run)
    handed_on = {flags.folder for flags in stages}
    inputs = [(flag, entry) for flags in stages for flag, entry in flags.inputs() if entry not in handed_on]
    for flags in stages:
        output.spare_inputs([*inputs, *sft.inputs()], Ledger(Path(flags.folder)))
    return stages


def _discard_if_all_is_finished(stages: Stages) -> None:
    """Only then does --overwrite train the same run again. Repeated after a stop, it resumes."""
    from tercet.utils import distributed
    from tercet.utils.run import identity, output
    from tercet.utils.storage.ledger import Ledger

    for flags in stages:
        ledger = Ledger(Path(flags.folder))
        if flags.resume_from or not output.is_finished(ledger) or identity.changes(ledger.run, makers(flags)[0](flags)):
            return
    for flags in reversed(list(stages)):
        with output.claimed(Path(flags.folder)) as ledger:
            distributed.on_first_rank(partial(output.discard, ledger))
