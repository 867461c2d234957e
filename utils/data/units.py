"""Which rows of a source are one unit, of which no part may be trained on if another part is held out.

A unit is usually a question. Where a question is only a frame, such as "Play.", what varies inside it sets the units.
"""

from dataclasses import dataclass

import numpy as np
from datasets import Dataset

from tercet.utils.batch import Ints
from tercet.utils.data.rows import Selection, column

Marks = np.typing.NDArray[np.bool_]

MANY_VARIANTS = 20  # of one question. In a source with fewer questions than this, any number above theirs is many.


@dataclass(frozen=True)
class Units:
    """Each array has a value for every entry of a source's table."""

    keys: Ints  # the hash of its unit
    by_system_prompt: Marks  # whether its system prompt, and not what the user says, is taken as the question
    by_task: Marks  # whether its task, and not its prompt, decides if it is held out


def units_of(table: Dataset) -> Units:
    """Dropped rows take part if they have a prompt, so that no length limit changes the units."""
    question, wording, system, setup, task = (
        column(table, name) for name in ("question", "wording", "system", "setup", "task")
    )
    asked = question != 0

    # A persona serves many questions. A system prompt that holds the task is one of many under the same few words.
    wordings = _distinct_within(question, wording)
    by_system_prompt = _are_many(wordings, question[asked]) & (wordings > _distinct_within(system, question))
    prompt = np.where(by_system_prompt, wording, question)

    setups = _distinct_within(prompt, setup)
    if len(np.unique(prompt[asked])) == 1:  # only its tasks can be held out
        variant = np.where(setups > 1, setup, task)
        by_task = _distinct_within(prompt, variant) > 1
        return Units(np.where(by_task, prompt ^ variant, prompt), by_system_prompt, by_task)

    by_task = _are_many(setups, prompt[asked]) & (setups > asked.sum() / 100)
    # If every prompt has several setups, --eval_data_path may hold the same prompts with other setups.
    by_setup = by_task | (setups[asked] > 1).all()
    return Units(np.where(by_setup, prompt ^ setup, prompt), by_system_prompt, by_task)


def possible_keys(rows: Selection) -> Ints:
    """Every key that these rows could have as units, since each source settles its units for itself."""
    prompts = rows.values("question"), rows.values("wording")
    variants = 0, rows.values("setup"), rows.values("task")
    return np.stack([prompt ^ variant for prompt in prompts for variant in variants])


def _are_many(variants: Ints, prompts: Ints) -> Marks:
    return variants > min(MANY_VARIANTS, len(np.unique(prompts)))


def _distinct_within(groups: Ints, values: Ints) -> Ints:
    """For each entry, count the distinct values among the entries of its group."""
    group_numbers, value_numbers = (np.unique(hashes, return_inverse=True)[1] for hashes in (groups, values))
    pairs = np.unique(group_numbers * len(values) + value_numbers)
    return np.bincount(pairs // len(values))[group_numbers]
