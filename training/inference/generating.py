"""`tercet generate`: answers in bulk. Only one chunk of them is ever in memory."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainerState

from tercet.training.inference.answer_file import AnswerFile
from tercet.training.inference.answerer import Answerer
from tercet.training.inference.flags import GenerateFlags
from tercet.training.step3_rlhf_finetuning.rewards import Scores
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout, Trajectory
from tercet.utils import distributed
from tercet.utils.data.columns import GENERATED, GENERATED_ROLES
from tercet.utils.data.splits import load_whole
from tercet.utils.errors import UserError
from tercet.utils.generation.draw import ALL
from tercet.utils.log import figures, progress, say
from tercet.utils.options.stored import record_of
from tercet.utils.run.loop import joined
from tercet.utils.run.metrics import finite
from tercet.utils.storage.lock import LOCK, locked

BATCHES_IN_A_CHUNK = 8  # so that waiting for a chunk's longest answers costs little
STREAM = 0
WRITTEN = re.compile(f"{GENERATED}({'|'.join(GENERATED_ROLES)}|text|reasoning|tokens|rejected_reward|reward(/.*)?)")

Line = dict[str, Any]


def generate(flags: GenerateFlags) -> None:
    with joined(flags), ExitStack() as held:
        load = partial(load_whole, flags.data_path, flags)
        answerer = Answerer(flags.model_name_or_path, flags, load, ("--max_new_tokens", flags.max_new_tokens))
        if flags.chooses:
            answerer.scorers.require_reward()
        file = distributed.on_first_rank(lambda: _claimed(Path(flags.output_path), answerer, held))
        if not file.is_finished:
            answerer.limit = file.answer_limit(answerer.limit, answerer.limits.answer)
            _answer_the_rest(answerer, flags, file)
            distributed.on_first_rank(file.finish)
        say(f"{flags.output_path}{' is already finished' * file.is_finished}: {figures(file.summary)}")


def _claimed(path: Path, answerer: Answerer, held: ExitStack) -> AnswerFile:
    if any(path.resolve() == Path(entry).resolve() for _, entry in answerer.flags.inputs()):
        raise UserError(f"--output_path {path} is an input. Choose another.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held.enter_context(locked(path, record_of(path).with_suffix(LOCK), "--output_path"))
        return AnswerFile(path, answerer.identity, answerer.flags.overwrite)
    except OSError as error:
        raise UserError(f"Cannot write --output_path {path}: {error.strerror}.") from error


def _answer_the_rest(answerer: Answerer, flags: GenerateFlags, file: AnswerFile) -> None:
    prompts, copies, ranks = answerer.prompts, flags.num_generations, distributed.world_size()
    done, chunk = int(file.summary.get("prompts", 0)), math.ceil(BATCHES_IN_A_CHUNK * answerer.rows / copies) * ranks
    with answerer.loaded(copies) as (rollouts, rewards), progress("Answering", len(prompts), done) as show:
        rollouts = replace(rollouts, top_k=flags.top_k or ALL, top_p=flags.top_p)
        for first in range(done, len(prompts), chunk):
            some = prompts.subset(np.arange(first, last := min(first + chunk, len(prompts))))
            with rollouts.actor.sampler.watched(partial(_show_share, show, first, last)):
                rollout = rollouts(some, copies, STREAM, flags.temperature, first)
            lines = _lines(rollout, rewards(rollout, TrainerState()), answerer)
            groups = [lines[start : start + copies] for start in range(0, len(lines), copies)]
            kept = list(chain.from_iterable(_kept(group, flags) for group in groups))
            counts = {"prompts": len(groups), "answers": len(lines), "lines": len(kept)}
            counts |= {"stopped": sum(line["generated_stopped"] for line in lines)}
            counts |= {"tokens": sum(line["generated_tokens"] for line in lines)}
            distributed.on_first_rank(partial(file.add, map(finite, kept), dict(counts)))
            show(last, "")


def _show_share(show: Callable[[int, str], None], first: int, last: int, share: float) -> None:
    show(first + math.ceil(share * (last - first)), "")


def _lines(rollout: Rollout, scores: Scores, answerer: Answerer) -> list[Line]:
    def line(place: int, it: Trajectory) -> Line:
        asked, toolbox = it.record.asked, answerer.scorers.toolbox
        # If the row is an earlier answer, nothing of that may stay beside this one.
        own = {name: value for name, value in it.record.columns.items() if not WRITTEN.fullmatch(name)}
        found = own | {
            "generated_text": it.text,
            "generated_stopped": it.stopped,
            "generated_tokens": len(it.log_probs),
        }
        if it.reasoning:
            found["generated_reasoning"] = it.reasoning
        found |= {f"{GENERATED}{name}": float(values[place]) for name, values in scores.values.items()}
        context = {"tools": toolbox.schemas if toolbox else asked.tools, "chat_template_kwargs": asked.template_kwargs}
        found |= {GENERATED + name: value for name, value in context.items() if value}
        return found | {"generated_messages": [*asked.messages, *it.messages]}

    return rollout.collected(list(map(line, rollout.places, rollout.own)))


def _kept(group: Sequence[Line], flags: GenerateFlags) -> Iterator[Line]:
    if not flags.chooses:
        yield from group
        return
    scored = [line for line in group if not math.isnan(line["generated_reward"])]
    if not (best := max(scored, key=lambda it: (it["generated_stopped"], it["generated_reward"]), default=None)):
        return
    worst = min(scored, key=lambda line: line["generated_reward"])
    if flags.keep_best:
        yield best
    elif best["generated_reward"] > worst["generated_reward"]:
        pair = {"generated_chosen": best["generated_messages"], "generated_rejected": worst["generated_messages"]}
        shared = {name: value for name, value in best.items() if name != "generated_messages"}
        yield shared | pair | {"generated_rejected_reward": worst["generated_reward"]}
