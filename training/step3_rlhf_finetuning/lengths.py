"""How the models' positions are shared between a prompt and its answer."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tercet.training.step3_rlhf_finetuning.tools.toolbox import Toolbox
from tercet.utils.data.encoding import UNLIMITED, Encoding
from tercet.utils.data.splits import Splits
from tercet.utils.models.spec import ModelSpec

SHORTEST_DEFAULT = 512  # for an answer


def load_prompts(
    load: Callable[[Encoding], Splits],
    models: Sequence[ModelSpec],
    limits: tuple[int | None, int | None],
    toolbox: Toolbox | None,
    flag: str = "--max_answer_seq_len",
) -> tuple[Splits, int, int]:
    """The prompts, the most tokens in one, and the most in an answer. `limits` are those that the flags give."""
    (prompt, answer), tools = limits, tuple(toolbox.schemas if toolbox else ())
    for model in models:
        model.require_positions((prompt or 1) + (answer or 1), f"--max_prompt_seq_len plus {flag}")
    positions = min(model.positions or UNLIMITED for model in models)
    room = positions - (answer or min(positions // 4, SHORTEST_DEFAULT))
    splits = load(Encoding("prompts", prompt or room, follows_data=prompt is None, tools=tools))
    longest = int(max(splits.train.lengths.max(initial=0), splits.held_out.lengths.max(initial=0)))
    if answer is None:  # reaching the limit is penalised, so it lies well beyond the data's own answers
        usual = np.percentile((splits.train or splits.held_out).values("answer_tokens"), 95)
        answer = min(max(math.ceil(1.5 * usual / 64) * 64, SHORTEST_DEFAULT), positions - longest)
    if toolbox:
        toolbox.prompt_limit = prompt or positions - answer
    return splits, min(prompt or longest, positions - answer), answer
