"""What a run records of itself, in any format. A stored run keeps its settings, even where a default has changed."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar, get_args

from tercet.utils.errors import UserError
from tercet.utils.files import write_json
from tercet.utils.log import say
from tercet.utils.options.flags import Flags, Stage, TrainFlags

F = TypeVar("F", bound=Flags)

FORMAT_VERSION = 2  # of run.json and checkpoints
RUN, SUMMARY, CHECKPOINTS, STATE = "run.json", "summary.json", "checkpoints", "state.json"
STAGES: tuple[str, ...] = get_args(Stage)
ASKED = ".stages.json"
EVALUATION = "evaluation"  # the folder in which `tercet run` compares its result with the model that it was given
METHODS = {
    **{"sft": "Supervised fine-tuning", "reward": "Reward modelling", "dpo": "Direct preference optimisation"},
    **{"dr_grpo": "Dr. GRPO", "distill": "On-policy distillation"},
}
# A run records its version's defaults. Those of format 1 did not, so these say how it acted where that has changed.
FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": {"learning_rate": 1e-5},
    "reward": {"learning_rate": 1e-5},
    "dpo": {"learning_rate": 1e-6},
    "rlhf": {
        **{"actor_learning_rate": 3e-6, "actor_lora_dim": 0, "actor_lora_module_name": None},
        **{"critic_learning_rate": 1e-5, "critic_lora_dim": 0, "critic_lora_module_name": None},
        **{"max_prompt_seq_len": 256, "max_answer_seq_len": 256, "lam": 0.95},
        **{"importance_cap": 0.0, "eval_num_generations": 1},
    },
}


def read_own(file: Path, keys: Collection[str]) -> dict[str, Any]:
    """A JSON file that Tercet wrote with these keys. Nothing, if it is absent, damaged or someone else's."""
    try:
        found = json.loads(file.read_bytes()) if file.is_file() else None
    except ValueError:
        return {}
    if not isinstance(found, dict) or not found.keys() >= set(keys):
        return {}
    if found.get("format_version", 1) > FORMAT_VERSION:
        raise UserError(f"{file} has format {found['format_version']}, which needs a newer Tercet.")
    return found


def read_run(folder: Path) -> dict[str, Any]:
    return read_own(folder / RUN, ("identity", "sizes", "ranks", "flags"))


def read_state(checkpoint: Path) -> dict[str, Any]:
    return read_own(checkpoint / STATE, ("format_version", "position", "trainers"))


def read_evaluation(folder: Path) -> dict[str, Any]:
    return read_own(folder / SUMMARY, ("stage", "models", "identity"))


def record_of(answers: Path) -> Path:
    """Where `tercet generate` notes what a file holds."""
    return answers.with_name(f".{answers.name}.json")


def stage_folders(folder: Path) -> list[Path]:
    """A stage's own, or those of `tercet run` in their order. Of DPO and step 3, the one asked for last counts."""
    asked = read_own(folder / ASKED, ["stages"]).get("stages", STAGES)
    return [it for it in (folder, *(folder / stage for stage in asked)) if read_run(it)]


def note_stages(folder: Path, stages: Sequence[str]) -> None:
    """Only where the folder also holds the other way to go on from step 1."""
    if any(read_run(folder / other) for other in {"dpo", "rlhf"} - {*stages}):
        write_json(folder / ASKED, {"stages": stages})


def policy_in(path: str) -> str:
    """Of a run's folder, the policy that its last finished stage advises. Any other path stays as it is."""
    folder = Path(path).expanduser()
    for stage in () if (folder / "config.json").exists() else reversed(stage_folders(folder)):
        if (summary := read_own(stage / SUMMARY, ("stage", "after"))) and summary["stage"] != "reward":
            advised = summary.get("verdict", {}).get("advised", "actor") if summary["stage"] == "rlhf" else ""
            say(f"{path} stands for {stage / advised}.")
            return str(stage / advised)
    return path


def method(stage: str, flags: Mapping[str, Any]) -> str:
    """In words."""
    name = flags["algorithm"] if stage == "rlhf" else stage
    rank = flags["actor_lora_dim" if stage == "rlhf" else "lora_dim"]
    return METHODS.get(name, name.upper()) + f" with LoRA of rank {rank}" * bool(rank)


def run_of(checkpoint: Path) -> dict[str, Any]:
    """The run that wrote a checkpoint. One of format 1 says so only by lying in that run's folder."""
    if not (state := read_state(checkpoint)):
        inside = sorted(checkpoint.glob(f"**/step-*/{STATE}"), key=lambda file: file.stat().st_mtime)
        advice = f" Did you mean {inside[-1].parent}?" if inside else ""
        raise UserError(f"{checkpoint} is not a checkpoint, or its {STATE} is damaged.{advice}")
    if run := state.get("run") or read_run(checkpoint.resolve().parents[1]):
        return run
    raise UserError(f"{checkpoint} has format 1, so it must lie in {CHECKPOINTS}/ beside its run's {RUN}.")


def defaults(kind: type[Flags]) -> dict[str, Any]:
    """As JSON has them."""
    return json.loads(json.dumps({it.name: it.default for it in fields(kind)}, default=lambda _: None))


def with_stored_defaults(flags: F, given: Collection[str]) -> F:
    if not isinstance(flags, TrainFlags):
        return flags
    run, now = continued_run(flags), defaults(type(flags))
    former = {name: it for name, it in run.get("defaults", {}).items() if it != now.get(name)}
    former |= FORMAT_1_DEFAULTS[flags.stage] if first_format(run) == 1 else {}
    kept: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in former.items()
        if run and name in now and name not in given and run["flags"].get(name, value) == value != getattr(flags, name)
    }
    stored = replace(flags, **kept)
    if not kept or (flags.overwrite and not flags.resume_from and _differs(stored, run)):
        return flags
    say("As the stored run began: " + " ".join(f"--{name} {value}" for name, value in kept.items()))
    return stored


def as_the_run_began(flags: TrainFlags, name: str) -> Any:
    """The value that a flag had in the stored run which these flags carry on. None if they start a new one."""
    run, folder = continued_run(flags), Path(flags.folder)
    if not run or not (flags.resume_from or (folder / SUMMARY).exists() or any(folder.glob(f"{CHECKPOINTS}/step-*"))):
        return None
    value = run["flags"].get(name)
    starts_anew = flags.overwrite and not flags.resume_from and _differs(replace(flags, **{name: value}), run)
    return None if starts_anew else value


def continued_run(flags: Flags) -> dict[str, Any]:
    """The stored run that these flags would carry on, if any."""
    if not isinstance(flags, TrainFlags):
        return {}
    folder = Path(flags.folder)
    if flags.resume_from and read_state(Path(flags.resume_from)):
        run = run_of(Path(flags.resume_from))
    else:
        run = {} if flags.overwrite and (folder / SUMMARY).exists() else read_run(folder)
    return run if run and run["identity"]["stage"] == flags.stage else {}


def first_format(run: dict[str, Any]) -> int:
    """Of the run that this one goes back to, through any number of --resume_from."""
    return run.get("first_format", 1) if run else FORMAT_VERSION


def began_in_format_1(flags: Flags) -> bool:
    return first_format(continued_run(flags)) == 1


def _differs(flags: TrainFlags, run: dict[str, Any]) -> bool:
    decisive = json.loads(json.dumps(flags.decisive()))
    return any(decisive.get(name, value) != value for name, value in run["flags"].items())
