"""How the models' positions are shared between a prompt and its answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tercet.training.step3_rlhf_finetuning.tools.toolbox import Toolbox
from tercet.utils.data.encoding import UNLIMITED, Encoding
from tercet.utils.data.splits import Splits
from tercet.utils.models.spec import ModelSpec

SHORTEST_DEFAULT = 512  # for an answer
REASONING_DEFAULTS = (32768, 16384, 8192, 4096, 2048, 1024)
FEWEST_AT_ONCE = 8  # answers that the cache must hold at such a limit, or decoding would crawl


@dataclass(frozen=True)
class Limits:
    """In tokens."""

    positions: int  # of the model that has the fewest
    prompt: int
    answer: int

    def raised_for_reasoning(self, fits: Callable[[int], bool], has_environment: bool) -> int:
        """The longest default answer limit that `fits` in memory. Reference answers do not show the reasoning."""
        prompt = max(self.prompt, self.positions // 4) if has_environment else self.prompt  # which adds to a prompt
        candidates = dict.fromkeys(min(limit, self.positions - prompt) for limit in REASONING_DEFAULTS)
        return next((limit for limit in candidates if limit > self.answer and fits(limit)), self.answer)


def load_prompts(
    load: Callable[[Encoding], Splits],
    models: Sequence[ModelSpec],
    given: tuple[int | None, int | None],
    toolbox: Toolbox | None,
    flag: str = "--max_answer_seq_len",
) -> tuple[Splits, Limits]:
    """`given` are the limits that the flags set for a prompt and for an answer."""
    (prompt, answer), tools = given, tuple(toolbox.schemas if toolbox else ())
    for model in models:
        model.require_positions((prompt or 1) + (answer or 1), f"--max_prompt_seq_len plus {flag}")
    positions = min(model.positions or UNLIMITED for model in models)
    room = positions - (answer or min(positions // 4, SHORTEST_DEFAULT))
    splits = load(Encoding("prompts", prompt or room, follows_data=prompt is None, tools=tools))
    longest = int(max(splits.train.lengths.max(initial=0), splits.held_out.lengths.max(initial=0)))
    if answer is None:  # reaching the limit is penalised, so it lies well beyond the data's own answers
        usual = np.percentile((splits.train or splits.held_out).values("answer_tokens"), 95)
        answer = min(max(math.ceil(1.5 * usual / 64) * 64, SHORTEST_DEFAULT), positions - longest)
    return splits, Limits(positions, min(prompt or longest, positions - answer), answer)


def limit_prompts(toolbox: Toolbox | None, asked: int | None, limits: Limits) -> None:
    """Tell an environment how long its text may make a prompt. `asked` is --max_prompt_seq_len."""
    if toolbox:
        toolbox.prompt_limit = asked or limits.positions - limits.answer
