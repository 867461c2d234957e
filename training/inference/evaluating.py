"""`tercet evaluate`: models answer the same prompts with the same random numbers, one model at a time."""

import gc
import json
import math
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerState

from tercet.training.inference.answerer import Answerer
from tercet.training.inference.flags import EvaluateFlags
from tercet.training.step3_rlhf_finetuning import verdict
from tercet.training.step3_rlhf_finetuning.exam import Exam
from tercet.training.step3_rlhf_finetuning.verdict import ACCURACIES, Outcome
from tercet.utils import distributed, hardware
from tercet.utils.data.encoding import Encoding
from tercet.utils.data.splits import Splits, at_most, load_splits, load_whole
from tercet.utils.errors import UserError
from tercet.utils.files import write_json
from tercet.utils.log import figures, say, speaks
from tercet.utils.options.stored import SUMMARY, read_evaluation
from tercet.utils.report.page import show_ending, write_report
from tercet.utils.run.identity import with_references
from tercet.utils.run.loop import joined
from tercet.utils.run.metrics import finite
from tercet.utils.storage.names import OUTCOMES, REPORT
from tercet.utils.tokens.contract import Contract

Measured = tuple[dict[str, float], list[Outcome]]


def evaluate(flags: EvaluateFlags, run: str | None = None) -> None:
    """`run` is the id of the run whose report is to show this evaluation, which then gets none of its own."""
    folder = Path(flags.output_dir)
    with joined(flags):
        models = _answerers(flags)
        if run is not None and flags.zero_stage == 3 and all(model.fits_unsharded for model in models):
            models = _answerers(replace(flags, zero_stage=0))  # training needed shards, but decoding from them is slow
        models[0].scorers.require_reward()
        _level(models, flags)
        for line in models[0].scorers.choice_of_accuracy():
            say(line)
        identity = json.loads(json.dumps([run, *(model.identity for model in models)]))
        done = distributed.on_first_rank(lambda: _is_done(folder, identity, flags.overwrite))
        if done and (run is not None or not flags.overwrite):
            say(f"{folder} already holds this evaluation.")
        else:
            measured = [_measure(model, flags) for model in models]
            doubts = [*models[0].scorers.doubts(), *models[0].scorers.without_scores(measured[-1][0]).values()]
            summary = _summary(flags, measured, doubts) | {"identity": identity, "run": run}
            distributed.on_first_rank(lambda: _write(folder, summary, measured))
        if speaks() and run is None:
            show_ending(folder)
            print(f"Report: {write_report(folder)}")


def _answerers(flags: EvaluateFlags) -> list[Answerer]:
    limit = "--max_answer_seq_len", flags.max_answer_seq_len
    return [Answerer(path, flags, partial(_rows, flags), limit) for path in flags.model_name_or_path]


def _rows(flags: EvaluateFlags, contract: Contract, encoding: Encoding) -> Splits:
    if flags.eval_data_path or not flags.eval_fraction:
        return load_whole(
            flags.eval_data_path or flags.data_path, flags, contract, encoding, bool(flags.eval_data_path)
        )
    return load_splits(flags, contract, encoding, every_held_out_row=True)


def _level(models: list[Answerer], flags: EvaluateFlags) -> None:
    """Give all the same limit, and the same tasks: each once, and only those that every one of them can take."""
    shared = reduce(np.intersect1d, (model.prompts.tasks for model in models))
    if not len(shared):
        raise UserError("No prompt suits all the models. Raise --max_prompt_seq_len, or --eval_fraction.")
    first = models[0].prompts.with_tasks(shared)
    if repeats := len(models[0].prompts) - len(np.unique(models[0].prompts.tasks)):
        say(
            f"{repeats} rows are left out, as they repeat an earlier row's prompt and task. A column sets a task if "
            "the environment's reset names it, or if a reward function does and it is not an id."
        )
    shared = at_most(first, flags.max_eval_rows).tasks
    limit = min(max(it.limit for it in models), *(it.limits.positions - it.limits.prompt for it in models))
    for model in models:
        model.prompts, model.limit = model.prompts.with_tasks(shared), limit


def _is_done(folder: Path, identity: list[Any], overwrite: bool) -> bool:
    earlier = read_evaluation(folder)
    if not earlier and (foreign := [it for it in (SUMMARY, OUTCOMES, REPORT) if (folder / it).exists()]):
        raise UserError(f"{folder} holds a {foreign[0]} that is not an evaluation's. Choose another --output_dir.")
    then = earlier.get("identity", [])
    is_same = len(then) == len(identity) and all(map(_is_same, then, identity))
    if earlier and not is_same and not overwrite:
        raise UserError(f"{folder} holds another evaluation. Choose another --output_dir, or pass --overwrite.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot write to --output_dir {folder}: {error.strerror}.") from error
    return is_same and (folder / OUTCOMES).exists()


def _is_same(then: Any, now: Any) -> bool:
    """Of a run's id, or of one model's identity. A flag that is newer than a stored evaluation was unset in it."""
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return then == now
    then = with_references(then, now)
    return all(then.get(name) == now.get(name) for name in then.keys() | now.keys())


def _measure(model: Answerer, flags: EvaluateFlags) -> Measured:
    gc.collect()  # the model before it
    hardware.current().start_afresh()
    with model.loaded(flags.answers_per_held_out_prompt) as (rollouts, rewards):
        _, found, outcomes = Exam(rollouts, rewards, model.prompts, flags)(TrainerState())
    if math.isnan(found["reward"]):
        raise UserError(model.scorers.no_reward_message(int(found["answers"])))
    say(f"{model.spec.path}: {figures(found)}")
    return found, outcomes


def _summary(flags: EvaluateFlags, measured: list[Measured], doubts: list[str]) -> dict[str, Any]:
    paths, (before, starting), text = flags.model_name_or_path, measured[0], list[str]()
    models: list[dict[str, Any]] = []
    for path, (after, outcomes) in zip(paths, measured, strict=True):
        accuracies = {name: verdict.accuracy(outcomes, name) for name in ACCURACIES if name in after}
        models.append({"path": path, "figures": after, "accuracies": accuracies})
        if len(models) > 1:
            found = verdict.compare(starting, outcomes)
            models[-1]["verdict"] = found | {"text": verdict.in_words(found, before, after, (paths[0], path))}
            concerns = () if text else doubts  # once, in the first comparison
            text += verdict.in_words(found, before, after, (paths[0], path), concerns)
    if len(models) == 1:
        text += doubts
        text.append(f"{paths[0]} has a mean reward of {before['reward']:.3g} on {len(starting)} prompts.")
        text += [f"{it['name']} is {verdict.rate_in_words(it)}." for it in models[0]["accuracies"].values()]
    described = {"stage": "evaluate", "data": flags.eval_data_path or flags.data_path, "prompts": len(starting)}
    return described | {"text": text, "verdict": models[-1].get("verdict"), "models": models}


def _write(folder: Path, summary: dict[str, Any], measured: list[Measured]) -> None:
    (folder / OUTCOMES).unlink(missing_ok=True)
    write_json(folder / SUMMARY, finite(summary))
    lines = (json.dumps(finite({"models": list(each)})) for each in zip(*(it for _, it in measured), strict=True))
    (folder / OUTCOMES).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
