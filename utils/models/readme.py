"""A model's README.md, the card that the hub shows. It is made from tercet.json, which holds no local path."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tercet.utils.files import read_json
from tercet.utils.tokens.contract import CARD

README = "README.md"
SHOWN = {
    **{"perplexity": "Perplexity", "accuracy": "Accuracy on pairs", "reward": "Reward", "judge": "Second scorer"},
    **{"greedy_accuracy": "Greedy accuracy", "teacher_kl": "KL to the teacher, nats a token"},
    **{"kl": "KL from the start, nats an answer", "answer_length": "Answer length, tokens", "stop_rate": "Stop rate"},
}


def write_readmes(folder: Path, summary: Mapping[str, Any]) -> None:
    """For every model in a folder of new exports."""
    for file in folder.rglob(CARD):
        (file.parent / README).write_text("\n".join(_lines(file.parent, summary, folder)) + "\n", encoding="utf-8")


def _lines(model: Path, summary: Mapping[str, Any], folder: Path) -> Iterator[str]:
    card, parts = read_json(model / CARD), model.relative_to(folder).parts
    base, (*earlier, latest) = card["base_model"], card["training"]
    scores = "score_offset" in card or "value_shift" in card or latest["stage"] == "reward"
    front = {"library_name": "peft" if "adapter" in parts else "transformers", "tags": ["tercet"]}
    front |= {"pipeline_tag": "text-classification" if scores else "text-generation"}
    front |= {"base_model": base["name"]} if base["on_hub"] else {}
    yield from ("---", *(f"{name}: {json.dumps(value)}" for name, value in front.items()), "---", "")
    what = "PPO's critic" if "value_shift" in card else "A reward model" if scores else "A language model"
    yield f"# {what} from `{base['name']}`\n"
    version, end = card["versions"]["tercet"], card["contract"]["end_token"]
    yield f"Trained with Tercet {version}. Every answer ends with `{end}`.\n"
    for number, stage in enumerate([*earlier, latest], 1):
        yield f"{number}. {stage['method']}, on {', '.join(f'`{name}`' for name in stage['data'])}"
    after = summary.get("best") if "step" in card else summary.get("after")
    if after and {"critic", "actor_ema"}.isdisjoint(parts):
        yield f"\n## Results\n\nOf the last stage, on {summary['rows']['held_out']} held-out rows.\n"
        yield "| | Before | After |\n| --- | --- | --- |"
        for name in (name for name in SHOWN if None not in (summary["before"].get(name), after.get(name))):
            yield f"| {SHOWN[name]} | {summary['before'][name]:.3g} | {after[name]:.3g} |"
    yield f"\n`{CARD}` has the flags and the libraries' versions. The base model's licence and the data's apply."
