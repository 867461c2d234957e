"""What step 3 says about its result."""

import json
import shutil

import numpy as np
import pytest
from pytest import approx

from tercet.training.step3_rlhf_finetuning import health, verdict
from tercet.utils.engine.reward_model import doubts_about
from tercet.utils.stats import sign_test, wilson_interval
from tests.support import stage_flags, summary, tercet, write_rows

FIGURES = dict.fromkeys(("reward", "kl", "answer_length", "stop_rate", "diversity"), 1.0) | {"empty_rate": 0.0}


def judged(gains, answer="new", **after):
    old, new = (
        [{"length": 5, "reward": it, "answer": said} for it in rewards]
        for said, rewards in (("old", gains * 0), (answer, gains))
    )
    found = verdict.compare(old, new)
    return " ".join(verdict.in_words(found, FIGURES, FIGURES | after))


def test_the_same_answer_is_a_tie_whatever_rounding_does_to_its_score():
    assert "wins 0, ties 20 and loses 0" in judged(np.full(20, 1e-7), answer="old")


def test_the_sign_test():
    assert [sign_test(*it) for it in ((0, 0), (5, 0), (1, 9), (900, 900))] == approx([1, 2 / 32, 22 / 1024, 1])


@pytest.mark.parametrize(
    ("gains", "finding", "tally"),
    [
        ([0] * 26, "is not shown to differ", "wins 0, ties 26 and loses 0 of 26"),
        ([1] * 8 + [0] * 92, "is better than", "wins 8, ties 92 and loses 0"),
        ([-1] * 8 + [0] * 92, "is worse than", "loses 8"),
        ([1] * 15 + [-1] * 11, "is not shown to differ", "p = 0.56"),
        ([0.01] * 20 + [-1] * 5, "is not shown to differ", "wins 20"),
    ],
)
def test_wins_ties_and_losses_decide_by_a_paired_test(gains, finding, tally):
    assert finding in (text := judged(np.array(gains, dtype=float))) and tally in text


def test_a_rise_in_empty_answers_is_mentioned():
    assert "Empty answers rose from 0.0% to 12.0%" in judged(np.ones(9), empty_rate=0.12)
    assert "Empty" not in judged(np.ones(9))


def test_the_verdict_separates_length_and_exposes_hacking():
    before = [{"length": 10, "reward": 0.0, "judge": 0.0, "answer": "old"}] * 40
    after = [{"length": 30, "reward": 1.0, "judge": -1.0}] * 30 + [{"length": 11, "reward": 0.0, "judge": 0.0}] * 10
    found = verdict.compare(before, [it | {"answer": "new"} for it in after])
    assert (found["win_rate"], found["similar_length"]["win_rate"], found["judge"]["win_rate"]) == (0.875, 0.5, 0.125)
    text = " ".join(verdict.in_words(found, FIGURES, FIGURES))
    assert text.startswith("By the second scorer, the final policy is worse") and "reward hacking" in text


@pytest.mark.parametrize(
    ("won", "candidates", "use"), [(7, 1, "actor_best/"), (7, 5, "actor/"), (12, 5, "actor_best/")]
)
def test_the_best_is_advised_only_for_a_lead_that_picking_cannot_explain(won, candidates, use):
    lead = verdict.contest(np.array([1.0] * won + [0.0] * 20), candidates)
    folder, reason = verdict.advice(5, {"reward": lead}, final_went_wrong=False)
    assert f"{folder}/" == use and reason.startswith(f"Use {use}")


@pytest.mark.parametrize(
    ("change", "right", "kinds"),
    [
        ({}, False, []),
        ({"distinct_answers": 0.1}, False, ["repeated"]),
        ({"distinct_answers": 0.1, "answer_length": 2}, True, []),
        ({"answer_length": 1, "empty_rate": 1}, True, ["empty"]),
        ({"kl": 31}, False, ["kl"]),
        ({"kl": 100, "answer_length": 2000}, False, []),
        ({"sampler_mismatch": 0.1}, False, ["mismatch"]),
    ],
)
def test_symptoms(change, right, kinds):
    start = {"answers": 16, "answer_length": 20, "empty_rate": 0, "distinct_answers": 1, "diversity": 0.8, "kl": 0}
    assert list(health.symptoms(start | change, start, 30, right)) == kinds


@pytest.mark.slow
def test_short_repeated_answers_that_are_right_are_no_collapse(assets, train, tmp_path):
    rows = [
        {"prompt": f"Is {it} a number?", "completion": "yes" if it % 4 == 0 else f"Well, {it} may be one of them"}
        for it in range(120)
    ]
    data = {"data_path": write_rows(tmp_path / "rows.jsonl", rows), "eval_fraction": 0.25}
    tercet("sft", **stage_flags("sft", assets, **data, max_steps=60, learning_rate=1e-2, output_dir=tmp_path / "sft"))
    (tmp_path / "yes.py").write_text(
        "def yes(completions, **_):\n    return [it.strip() == 'yes' for it in completions]"
    )
    flags = {"actor_model_name_or_path": tmp_path / "sft", "critic_model_name_or_path": None, "algorithm": "grpo"}
    flags |= {"reward_function": f"{tmp_path}/yes.py:yes", "max_steps": 15, "actor_learning_rate": 5e-3}
    found = summary(train("rlhf", **data, **flags, max_answer_seq_len=24))
    assert found["before"]["reward"] < 0.5 < 0.9 < found["after"]["reward"] and found["verdict"]["finding"] == "better"
    assert "collapsing" not in str(found["warnings"]) and "Use actor_best" not in str(found["verdict"]["text"])


@pytest.mark.parametrize(
    ("accuracy", "longer", "doubt"), [(0.55, 0.4, "beat chance"), (0.69, 0.66, "longer answer wins"), (0.9, 0.66, None)]
)
def test_a_reward_model_must_beat_chance_and_length(accuracy, longer, doubt):
    audit = {"pairs": 93, "accuracy": accuracy, "accuracy_interval": wilson_interval(accuracy, 93)}
    found = doubts_about("It", audit | {"longer_wins_accuracy": longer})
    assert (doubt in found[0] and "more pairs" in found[0]) if doubt else not found


def test_doubt_in_the_reward_model_comes_before_step_3_and_opens_the_verdict(train, assets, tmp_path, capsys):
    model = shutil.copytree(assets / "reward", tmp_path / "reward", ignore=shutil.ignore_patterns("summary.json"))
    card = json.loads((model / "tercet.json").read_text())
    card["audit"]["accuracy_interval"][0] = 0.4
    (model / "tercet.json").write_text(json.dumps(card))
    first = summary(train("rlhf", critic_model_name_or_path=model, max_steps=1))["verdict"]["text"][0]
    log = capsys.readouterr().err
    assert "not shown to beat chance" in first and log.index(first) < log.index("fast path")
