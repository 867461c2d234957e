"""Rows that share a prompt: when they are different tasks, and when they are one question."""

import unicodedata

import numpy as np
import pytest

from tercet.training.stages import KINDS, makers
from tercet.utils.data import splits as splitting
from tercet.utils.errors import UserError
from tercet.utils.options.parser import build, split
from tests.support import read_rows, summary, tercet, words, write_rows

CODE = """
import functools

class Guess:
    def reset(self, seed, **_):
        self.seed = seed
        return f" The number is near {seed}."

    def get_reward(self):
        return float(self.seed % 2)

class Rewarding:
    def get_reward(self):
        return 0.0

class LooksUp(Rewarding):
    def reset(self, **row):
        return f"{row.get('seed')} {row['task_id'] if 'task_id' in row else ''}"

class HandsOn(Rewarding):
    def reset(self, **row):
        self.row = row
        return " Go."

class Silent(Rewarding):
    def reset(self, **kwargs):
        pass

def blind(completions, **kwargs):
    return [0] * len(completions)

def names_all(completions, seed=None, id=None, chosen=None, rejected=None, **_):
    return blind(completions)

@functools.wraps(names_all)
def wrapped(**kwargs):
    return names_all(**kwargs)

def looks_up(completions, **kwargs):
    return [0 for _ in kwargs.get("seed", completions)]

def hands_on(**kwargs):
    return blind(**kwargs)

def by_solution(completions, solution):
    return blind(completions)

def as_in_verl(data_source, solution_str, ground_truth, extra_info):
    return 0

one_line = functools.partial(lambda completions, **kwargs: [0 for _ in kwargs["seed"]])
"""
SEEDS = [{"prompt": [{"role": "user", "content": "Play."}], "seed": seed} for seed in range(40)]
QUESTIONS = [{"prompt": f"What is {number} doubled?", "answer": str(2 * number)} for number in range(60)]


@pytest.fixture
def code(tmp_path):
    """The flag for a class or a function of CODE."""
    (file := tmp_path / "user.py").write_text(CODE)
    return lambda name: {"environment" if name[0].isupper() else "reward_function": f"{file}:{name}"}


@pytest.fixture
def splits(base, code, tmp_path):
    """The rows of a stage. `reader` is the environment or the reward of step 3."""

    def plan(rows, reader="blind", stage="rlhf", held_out=None, **flags):
        own = {"actor_model_name_or_path": base, **code(reader)} if stage == "rlhf" else {"model_name_or_path": base}
        own |= {"data_path": write_rows(tmp_path / "rows.jsonl", rows), "dry_run": True}
        own |= {"eval_data_path": write_rows(tmp_path / "eval.jsonl", held_out)} if held_out else {"eval_fraction": 0.2}
        settings = build(KINDS[stage], split(words(**own | flags)), stage)
        return makers(settings)[0](settings).splits

    return plan


def values(rows, name):
    return [record.columns.get(name) for record in rows.records(range(len(rows)))]


def prompts(rows):
    return set(rows.values("prompt").tolist())


@pytest.mark.parametrize("reader", ["Guess", "LooksUp", "HandsOn", "names_all", "wrapped", "looks_up", "one_line"])
def test_seeds_that_the_code_reads_are_tasks(splits, reader):
    found = splits([row | {"id": f"{copy}-{row['seed']}"} for row in SEEDS for copy in "ab"], reader)
    held_out, trained = values(found.held_out, "seed"), values(found.train, "seed")
    assert 2 <= len(held_out) <= 16 and found.overlap == found.dropped_for_overlap == 0
    assert sorted([*held_out, *held_out, *trained]) == sorted(2 * list(range(40)))


@pytest.mark.parametrize("reader", ["blind", "Silent"])
def test_seeds_that_nothing_reads_are_not(splits, reader):
    assert len(splits(SEEDS, reader).held_out) == 0


@pytest.mark.parametrize("reader", ["HandsOn", "hands_on", "names_all", "by_solution", "as_in_verl"])
def test_ids_and_compared_answers_never_divide_a_question(splits, reader):
    rows = [
        {"prompt": f"Why {at % 3}?", "id": at, "rowIndex": at, "extra_info": {"index": at}, "rejected": f"No {at}"}
        | {"chosen": f"Because of the number {at}, as a long and carefully written answer would now go on to show."}
        for at in range(90)
    ]
    found = splits(rows, reader)
    assert (len(found.train), len(found.held_out)) in ((60, 1), (30, 2))
    assert prompts(found.train).isdisjoint(prompts(found.held_out))
    assert len(splits(rows[::3], reader).held_out) == 0


def test_answers_in_columns_of_any_name_do_not_either(splits):
    rows = [{"prompt": "Why?", "good": f"Yes {at}", "bad": f"No {at}"} for at in range(40)]
    assert len(splits(rows, "HandsOn", columns=["chosen=good", "rejected=bad"]).held_out) == 0


def test_a_bare_answer_is_a_task_and_a_worked_one_is_not(splits):
    assert len(splits([{"prompt": "Guess.", "answer": at} for at in range(40)], "by_solution").held_out) > 1
    worked = [{"prompt": "Why?", "answer": f"{'Because. ' * 9}{at}"} for at in range(40)]
    assert len(splits(worked, "by_solution").held_out) == 0


def test_an_id_is_a_task_if_reset_names_it_or_the_prompt_is_empty(splits):
    for prompt, reader in (("Play.", "LooksUp"), ("", "HandsOn")):
        assert len(splits([{"prompt": prompt, "task_id": at} for at in range(40)], reader).held_out) > 1


def test_a_real_questions_few_seeds_stay_together_and_each_counts(splits):
    rows = [row | {"seed": seed} for row in QUESTIONS for seed in range(3)]
    found, by_prompt = splits(rows, "Guess"), splits(rows)
    assert found.train.fingerprint == by_prompt.train.fingerprint
    assert prompts(found.held_out) == prompts(by_prompt.held_out) and len(found.held_out) == 3 * len(by_prompt.held_out)


def test_every_game_has_tasks_on_both_sides_and_in_step_3s_share(splits):
    found = splits([row | {"prompt": game} for game in ("Go.", "Nim.") for row in SEEDS], "Guess", data_split="1,1,2")
    assert set(values(found.train, "prompt")) == set(values(found.held_out, "prompt")) == {"Go.", "Nim."}
    assert 20 < len(found.train) < 45


def test_step_3_still_holds_out_what_the_earlier_stages_did(splits):
    rows = [row | {"prompt": f"Game {game}.", "chosen": "a", "rejected": "b"} for game in range(8) for row in SEEDS]
    last = splits(rows, "Guess")
    for stage in ("sft", "reward"):
        earlier = prompts(splits(rows, stage=stage).held_out)
        assert earlier and earlier <= prompts(last.held_out) and earlier.isdisjoint(prompts(last.train))


@pytest.mark.parametrize(("games", "seeds"), [(1, 40), (8, 4)])
def test_an_evaluation_file_may_hold_other_seeds_of_the_same_prompts(splits, games, seeds):
    def rows(numbers):
        return [{"prompt": f"Game {game}.", "seed": seed} for game in range(games) for seed in numbers]

    found = splits(rows(range(seeds)), "Guess", held_out=rows([0, 100, 101]))
    assert len(found.held_out) == 3 * games and found.dropped_for_overlap == games
    assert set(values(found.train, "seed")) == set(range(1, seeds))


@pytest.mark.parametrize(
    "prompt", ["", [], [{"role": "user", "content": ""}], [{"role": "system", "content": "Rules."}]], ids=str
)
def test_an_empty_prompt_needs_an_environment_that_gives_the_task(splits, prompt):
    rows = [row | {"prompt": prompt} for row in SEEDS]
    found = splits(rows, "Guess")
    assert len(found.train) + len(found.held_out) == 40 and len(found.held_out) > 1
    assert found.train.records([0])[0].asked.prompt[-1] == {"role": "user", "content": ""}
    with pytest.raises(UserError, match=r"no prompt|no layout"):
        splits(rows, "names_all")
    with pytest.raises(UserError, match=r"has an empty prompt, and \S+Silent.reset returned no text"):
        splits(rows, "Silent")


def test_a_stray_empty_prompt_is_dropped_if_reset_gives_no_task(splits):
    assert splits([*QUESTIONS, {"prompt": "", "answer": "1"}], "Silent").fingerprint == splits(QUESTIONS).fingerprint


@pytest.mark.parametrize("prompt", ["Play.", ""])
@pytest.mark.slow
def test_seeded_tasks_are_evaluated_and_trained_on(base, code, tmp_path, prompt):
    data = write_rows(
        tmp_path / "rows.jsonl", [row | {"prompt": [{"role": "user", "content": prompt}]} for row in SEEDS]
    )
    flags = code("Guess") | {"data_path": data, "max_answer_seq_len": 2}
    found = summary(tercet("evaluate", model_name_or_path=base, output_dir=tmp_path / "evaluation", **flags))
    assert found["prompts"] == 40 and found["models"][0]["figures"]["greedy_accuracy"] == 0.5
    folder = tercet("rlhf", actor_model_name_or_path=base, max_steps=1, output_dir=tmp_path / "out", **flags)
    rows = summary(folder)["rows"]
    assert rows["held_out"] > 0 and rows["train"] + rows["held_out"] == 40
    for line in read_rows(folder / "rollouts.jsonl"):
        assert line["prompt"] == f"{prompt} The number is near {line['columns']['seed']}."


def asking(text, system=None):
    turns = [("system", system), ("user", text), ("assistant", "So.")]
    return {"messages": [{"role": role, "content": said} for role, said in turns if said]}


ASKED = "Is the caf\u00e9 2\u00b2 km away?"
DISGUISED = [
    asking(ASKED, "Be brief."),
    *(asking(text) for text in (ASKED.replace(" ", "  "), f"{ASKED}\n", ASKED.replace(" ", "\u00a0"), ASKED.upper())),
    *(asking(text) for text in (unicodedata.normalize("NFD", ASKED), ASKED.replace("?", "\uff1f"), f"\ufeff{ASKED}")),
]
OTHERS = [asking(ASKED.replace("\u00b2", "2")), *(asking(f"What is {number}?") for number in range(30))]


@pytest.mark.parametrize("stage", ["sft", "rlhf"])
def test_a_held_out_question_is_not_trained_on_in_any_disguise(splits, stage):
    found = splits(DISGUISED + OTHERS, stage=stage, held_out=[asking(ASKED)])
    assert (len(found.train), found.dropped_for_overlap, found.overlap) == (len(OTHERS), len(DISGUISED), 0)
    assert len(splits([asking(ASKED), *OTHERS], stage=stage, held_out=DISGUISED[:1]).train) == len(OTHERS)


def test_nor_where_a_share_of_one_file_is_held_out(splits):
    found = splits([{"prompt": f"{word} {at}?", "at": at} for at in range(60) for word in ("Why", "why")])
    assert set(values(found.train, "at")).isdisjoint(values(found.held_out, "at")) and found.dropped_for_overlap > 5


def test_personas_do_not_hide_a_common_question(splits):
    rows = [asking(f"Why {at}?", f"Be {copy % 3}.") | {"at": at} for at in range(10) for copy in range(24)]
    found = splits(rows)
    assert set(values(found.train, "at")).isdisjoint(values(found.held_out, "at")) and found.dropped_for_overlap > 0


@pytest.mark.parametrize("others", [[], OTHERS], ids=["alone", "mixed"])
def test_a_system_prompt_that_holds_the_task_is_the_question(splits, others):
    rows = [asking(order, f"Passage {at}.") for at in range(30) for order in ("Sum up.", "Translate.")] + others
    found = splits(rows, stage="sft")
    assert len(found.train) + len(found.held_out) == len(rows) and len(found.held_out) > 5
    assert splits(rows, stage="sft", held_out=[asking("Sum up.", "Passage  3.")]).dropped_for_overlap == 1


@pytest.mark.slow
def test_the_summary_measures_the_overlap(train, tmp_path, monkeypatch):
    held_out = write_rows(tmp_path / "eval.jsonl", [asking(ASKED), asking("New?")])
    data = {"data_path": write_rows(tmp_path / "rows.jsonl", DISGUISED + OTHERS), "eval_data_path": held_out}
    found = summary(train("sft", max_steps=1, **data))["rows"]
    assert found == {"train": 31, "held_out": 2, "overlap": 0, "dropped_for_overlap": 8}
    monkeypatch.setattr(splitting, "_not_held_out", lambda rows, *_: np.arange(len(rows)))
    found = summary(train("sft", "leaking", max_steps=1, **data))["rows"]
    assert found == {"train": 39, "held_out": 2, "overlap": 1, "dropped_for_overlap": 0}


def test_a_files_only_row_is_trained_on_whatever_its_lot(splits):
    assert [len(splits([{"prompt": f"Why {at}?"}]).train) for at in range(12)] == [1] * 12
