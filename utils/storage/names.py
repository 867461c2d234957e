"""The names that a stage writes to."""

import re
from pathlib import Path
from typing import Any

from tercet.utils.options.stored import CHECKPOINTS, STATE, SUMMARY, read_state

METRICS, ROLLOUTS, TRACE, BOARD, REPORT = "metrics.jsonl", "rollouts.jsonl", "trace.json", "tensorboard", "report.html"
OUTCOMES = "outcomes.jsonl"  # of an evaluation
_MODEL = (
    r"config\.json|generation_config\.json|tokenizer\.json|tokenizer_config\.json|chat_template\.jinja|tercet\.json|"
    r"model\.safetensors|model\.safetensors\.index\.json|model-\d{5}-of-\d{5}\.safetensors"
)
_ADAPTER = r"README\.md|adapter_config\.json|adapter_model\.safetensors"
_EVENTS = r"events\.out\.tfevents\.\d+\..+\.\d+\.\d+"
_FORMAT_1_TENSOR = r"(model|actor|critic|ema|best)\..+\..+\.safetensors"


def wanted(folder: Path, flags: dict[str, Any], stage: str) -> list[Path]:
    """What lies where a run with these flags would write a file."""
    found = [folder / name for name in (SUMMARY, METRICS, *[TRACE] * flags["profile"])]
    models = {folder: flags.get("lora_dim")}
    if stage == "rlhf":
        found += [folder / ROLLOUTS, folder / "comparison.jsonl"]
        actors = ("actor", "actor_best", *["actor_ema"] * flags["enable_ema"])
        models = {folder / name: flags["actor_lora_dim"] for name in actors}
        models |= {folder / "critic": flags["critic_lora_dim"]} if flags["algorithm"] == "ppo" else {}
    for model, adapted in models.items():
        if model.is_symlink() and model != folder:
            found.append(model)
        else:
            found += _matching(model, _MODEL) + (_matching(model / "adapter", _ADAPTER) if adapted else [])
    folders = [folder / CHECKPOINTS, *steps_in(folder), *models, *(it / "adapter" for it in models if models[it])]
    found += [path for path in folders if path.is_file()] + [step / STATE for step in steps_in(folder)]
    return [path for path in found if path.is_symlink() or path.exists()]


def written_by_format_1(folder: Path, run: dict[str, Any]) -> list[str]:
    """That format kept no record, but its names are known."""
    found = [path for path in wanted(folder, run["flags"], run["identity"]["stage"]) if path.name != STATE]
    for step in filter(read_state, steps_in(folder)):
        found += [step / STATE, *_matching(step, _FORMAT_1_TENSOR)]
    found += _matching(folder / BOARD, _EVENTS) + _matching(folder, r"\.partial") + own_report(folder)
    return [path.relative_to(folder).as_posix() for path in found]


def own_report(folder: Path) -> list[Path]:
    return list(filter(is_report, [folder / REPORT]))


def is_report(file: Path) -> bool:
    """A report says who wrote it, since `tercet report` also writes into folders that have no record."""
    return file.is_file() and b"<title>Tercet report: " in file.read_bytes()[:1000]


def steps_in(folder: Path) -> list[Path]:
    """Whatever is named as a checkpoint is, the oldest first."""
    return sorted(_matching(folder / CHECKPOINTS, r"step-\d+"), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _matching(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))
