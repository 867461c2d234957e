"""A summed reward may rise while something that matters falls. Such a policy is never advised."""

import numpy as np
import pytest

from tercet.training.step3_rlhf_finetuning.evaluation import Evaluation, Evaluations
from tests.support import function, same_weights, summary

FIGURES = dict.fromkeys(("kl", "answer_length", "stop_rate", "diversity"), 1.0) | {"empty_rate": 0.0}
PROMPTS = np.arange(100)


def evaluation(name, sources=("data",), **scores):
    scores = {measure: np.broadcast_to(values, PROMPTS.shape).astype(float) for measure, values in scores.items()}
    outcomes = [
        {"answer": name, "length": 5, "source": sources[at % len(sources)], "k": 4}
        | {measure: values[at] for measure, values in scores.items()}
        for at in PROMPTS
    ]
    return Evaluation(FIGURES | {measure: values.mean() for measure, values in scores.items()}, outcomes, sound=True)


def judged(*evaluations, concerns=()):
    """The verdict on the last, and the best step."""
    history = Evaluations()
    for step, each in enumerate(evaluations):
        history.add(step, each)
    return history.verdict(evaluations[-1], len(evaluations) - 1, concerns), history.best["step"]


@pytest.mark.parametrize(
    ("measure", "opening"),
    [
        (
            "greedy_accuracy",
            "By greedy accuracy, the final policy is worse than the starting one: that fell from 50% to 20%",
        ),
        ("avg_at_k", "By sampled accuracy, the final policy is worse"),
        ("accuracy_reward", "By the accuracy reward, the final policy is worse"),
        ("judge", "By the second scorer, the final policy is worse"),
    ],
)
def test_a_fall_beside_a_rising_reward_is_the_first_line(measure, opening):
    start = evaluation("old", reward=0.5, **{measure: PROMPTS < 50})
    verdict, best = judged(start, evaluation("new", reward=1.2, **{measure: PROMPTS < 20}), concerns=["A doubt."])
    assert verdict["text"][0].startswith(opening) and verdict["text"][1] == "A doubt."
    assert (verdict["finding"], verdict["reward_finding"], verdict["advised"], best) == (
        "worse",
        "better",
        "actor_best",
        0,
    )
    assert not any("is better" in line for line in verdict["text"])


def test_one_source_that_is_forgotten_is_named():
    sources = ("maths", "maths", "maths", "maths", "code")
    start, final = evaluation("old", sources, reward=0.5), evaluation("new", sources, reward=PROMPTS % 5 < 4)
    verdict, _ = judged(start, final)
    assert verdict["text"][0].startswith(
        "By the reward on code, the final policy is worse than the starting one: that fell"
    )
    assert [it["source"] for it in verdict["regressions"]] == ["code"] and verdict["advised"] == "actor_best"


def test_a_fall_within_noise_is_no_regression():
    start = evaluation("old", reward=0.5, judge=PROMPTS < 50)
    verdict, _ = judged(start, evaluation("new", reward=1.2, judge=PROMPTS < 48))
    assert (verdict["finding"], verdict["regressions"], verdict["advised"]) == ("better", [], "actor")


@pytest.mark.parametrize("measure", ["judge", "greedy_accuracy"])
def test_the_best_is_not_the_one_that_exploits_the_reward(measure):
    start, honest = (evaluation(f"{rate}", reward=rate / 100, **{measure: rate > PROMPTS}) for rate in (30, 70))
    verdict, best = judged(start, honest, evaluation("exploit", reward=5.0, **{measure: PROMPTS < 35}))
    assert best == 1 and verdict["advised"] == "actor_best" and "policy of step 1" in verdict["text"][-1]


def test_the_reward_breaks_ties_in_accuracy():
    evaluations = [evaluation(f"{reward}", reward=reward, greedy_accuracy=1) for reward in (1, 3, 2)]
    verdict, best = judged(*evaluations)
    assert best == 1 and verdict["advised"] == "actor_best"


@pytest.mark.slow
def test_a_run_that_trades_accuracy_for_another_reward_advises_its_start(train, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def correct(completion_ids):\n    return [len(ids) > 3 for ids in completion_ids]\n"
    )
    flags = {"reward_function": [f"{tmp_path}/rewards.py:correct", function("brevity")], "algorithm": "grpo"}
    flags |= {"critic_model_name_or_path": None, "max_steps": 20, "actor_learning_rate": 1e-2, "eval_fraction": 0.3}
    folder = train("rlhf", **flags, kl_coef=0)
    found = summary(folder)
    assert found["after"]["reward"] > found["before"]["reward"] and found["verdict"]["reward_finding"] == "better"
    assert "accuracy, the final policy is worse" in found["verdict"]["text"][0]
    assert found["verdict"]["advised"] == "actor_best" and not same_weights(folder / "actor", folder / "actor_best")
    assert found["best"]["avg_at_k"] >= found["before"]["avg_at_k"]
