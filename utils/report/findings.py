"""What a report says in words."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tercet.utils.options.stored import method
from tercet.utils.report.runs import Folder, StageRun

HEADLINES = {"sft": "perplexity", "reward": "accuracy", "dpo": "accuracy", "rlhf": "reward"}


def facts(folder: Folder) -> dict[str, str]:
    if not folder.runs:
        models, data = [it["path"] for it in folder.evaluation["models"]], folder.evaluation["data"]
        return {"Models": ", ".join(models), "Data": f"{_names(data)} ({folder.evaluation['prompts']} prompts)"}
    first, flags = folder.runs[0].flags, folder.runs[-1].flags
    found = {
        "Model": first.get("model_name_or_path") or first["actor_model_name_or_path"],
        "Data": _names(entry for run in folder.runs for entry in run.flags["data_path"]),
        "Method": " → ".join(method(run.stage, run.flags) for run in folder.runs),
    }
    named = [*flags.get("reward_model_name_or_path", ()), *flags.get("reward_function", ()), flags.get("environment")]
    others = {"Reward": _names(filter(None, named)), "Teacher": flags.get("teacher_model_name_or_path")}
    return found | {name: text for name, text in others.items() if text}


def _names(entries: Iterable[str]) -> str:
    """A whole path is in the settings."""
    return ", ".join(dict.fromkeys(Path(it).name if Path(it).is_absolute() else it for it in entries))


def verdict(folder: Folder) -> list[str]:
    if not folder.runs:
        return folder.evaluation["text"]
    last = folder.runs[-1]
    if not last.summary:
        return [f"There is no verdict yet: the run is unfinished, at step {len(last.metrics)} of {last.stage}."]
    if not last.summary["after"]:
        return ["There is no verdict, because no rows were held out."]
    if "verdict" in last.summary:
        return last.summary["verdict"]["text"]
    name = HEADLINES[last.stage]
    return [f"Held-out {name} went from {last.summary['before'][name]:.4g} to {last.summary['after'][name]:.4g}."]


def against_supplied(folder: Folder) -> list[str]:
    return folder.evaluation["verdict"]["text"] if folder.runs and folder.evaluation.get("verdict") else []


def next_steps(folder: Folder) -> list[tuple[str, str]]:
    """Each is a sentence, and a command or nothing."""
    if not folder.runs:
        return []
    last, place = folder.runs[-1], shlex.quote(str(folder.path))
    if not last.summary:
        return [("Run the same command again. It resumes.", "")]
    steps = [(text, "") for text in _remedies(last)]
    if last.stage == "reward":
        return [*steps, ("Try it.", f"tercet score --model_name_or_path {place}")]
    return [*steps, ("Try it.", f"tercet chat --path {place}")]


def _remedies(last: StageRun) -> list[str]:
    found: dict[str, Any] = last.summary.get("verdict", {})
    if not last.summary["after"]:
        return ["Hold out rows with --eval_fraction or --eval_data_path, to see what training does."]
    if found.get("finding") == "undecided":
        return ["Train for more --max_steps or at a higher learning rate, or hold out more prompts."]
    if found.get("finding") == "worse":
        return ["Lower --actor_learning_rate or raise --kl_coef, and read rollouts.jsonl."]
    if found.get("finding") and "greedy_accuracy" not in found and "teacher_kl" not in last.summary["after"]:
        if not found["judge"]:
            return ["Read the answers, and confirm the gain with a second scorer: --judge_model_name_or_path."]
        if found["judge"]["finding"] != "better":
            return ["Read the answers: the second scorer does not confirm the gain."]
    return []


def label(path: Path, others: list[Path]) -> str:
    """The shortest ending that tells a folder from the others."""
    own, rivals = path.resolve().parts, [it.resolve().parts for it in others if it != path]
    count = next((count for count in range(1, len(own)) if all(it[-count:] != own[-count:] for it in rivals)), 1)
    return "/".join(own[-count:])
