"""The update follows the reward, however sparse, shifted, drifting or mixed in scale that is."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

from tercet.training.stages import parse
from tercet.training.step3_rlhf_finetuning.advantages import Experience, estimate
from tercet.training.step3_rlhf_finetuning.algorithms import PRESETS
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.reward_scale import RewardScale
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.utils.engine.trainer import Trainer
from tercet.utils.errors import UserError
from tercet.utils.objectives import losses
from tests.support import function, metrics, save_model, summary, tercet, words, write_rows

FLAGS = {
    name: parse(
        RLHFFlags,
        words(algorithm=name, actor_model_name_or_path="a", data_path="d", reward_function="r", kl_coef=0)
        + ["--teacher_model_name_or_path", "t"] * (name == "distill"),
        "rlhf",
    )
    for name in PRESETS
}
UNBIASED = ("ppo", "rloo", "dr_grpo")


class Run:
    """The reward's share of the advantages: answers have one token, and the critic, KL and penalties are all zero."""

    def __init__(self, method):
        self.flags, self.scale = FLAGS[method], RewardScale()

    def advantages(self, groups):
        zeros = [np.zeros(1, np.float32)] * groups.size
        answers = [SimpleNamespace(stopped=True, log_probs=zeros[0])] * groups.size
        rollout = Rollout(answers, [list(range(groups.size))], groups.shape[1])
        standard, self.clipped = self.scale(groups.ravel(), groups.shape[1], self.flags.clip_reward)
        found = estimate(Experience(rollout, None, [], zeros), standard, 0.0, self.flags).advantages
        return np.where(np.isnan(groups), np.nan, np.concatenate(found).reshape(groups.shape))


@st.composite
def reward_streams(draw):
    """[steps, prompts, answers]"""
    chance = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (draw(st.integers(1, 6)), draw(st.sampled_from([1, 4, 32])), draw(st.sampled_from([2, 4, 8])))
    rate = draw(st.sampled_from([0.003, 0.04, 0.5, 0.97]))
    rewards = (chance.random(shape) < rate) - draw(st.sampled_from([0.0, 0.01])) * chance.integers(2, size=shape)
    is_rare_task = chance.random((*shape[:2], 1)) < draw(st.sampled_from([0.0, 0.03, 0.5]))
    scale, level = draw(st.sampled_from([1e-2, 3, 1e2])), draw(st.sampled_from([-600, 0, 6]))
    rewards = np.where(is_rare_task, level + scale * chance.integers(2, size=shape), rewards)
    rewards += (
        draw(st.sampled_from([0, -50, 1e4])) + draw(st.sampled_from([0, -3, 3])) * np.arange(shape[0])[:, None, None]
    )
    if draw(st.booleans()):
        rewards.flat[chance.integers(rewards.size)] -= 1000
    return np.where(chance.random(shape) < draw(st.sampled_from([0.0, 0.3])), np.nan, rewards)


@pytest.mark.parametrize("method", PRESETS)
@settings(max_examples=60)
@given(reward_streams())
def test_a_better_answer_ranks_higher_in_its_group(method, stream):
    run = Run(method)
    for groups in stream:
        for rewards, advantages in zip(groups, run.advantages(groups), strict=True):
            better = rewards[:, None] > rewards
            assert (advantages[:, None] >= advantages)[better].all()
            if better.any():
                assert np.nanmax(advantages) > np.nanmin(advantages)


@pytest.mark.parametrize("method", UNBIASED)
@settings(max_examples=8)
@given(
    rate=st.sampled_from([0.01, 0.04]),
    stake=st.sampled_from([1, -1]),
    pays=st.booleans(),
    shift=st.sampled_from([0, -100]),
    drift=st.sampled_from([0, 0.002]),
    missing=st.sampled_from([0, 0.3]),
    other_scale=st.sampled_from([0, 0.03]),
)
def test_the_expected_update_favours_the_action_that_is_worth_more(
    method, rate, stake, pays, shift, drift, missing, other_scale
):
    """Trying has a sure effect and a rare one of the other sign, which is worth three times as much if it `pays`."""
    run, chance, pull, shape = Run(method), np.random.default_rng(0), 0.0, (64, 8)
    sure = -stake * rate * (1 / 3 if pays else 3)
    for step in range(20):
        tries = chance.permuted(np.tile([True, False], (shape[0], shape[1] // 2)), axis=1)
        rewards = shift + drift * step + tries * (sure + stake * (chance.random(shape) < rate))
        rewards = np.where(chance.random((shape[0], 1)) < other_scale, shift + 6.0, rewards)
        rewards[chance.random(shape[0]) < missing] = np.nan
        pull += np.nansum(run.advantages(rewards) * (tries - 0.5))
    assert np.sign(pull) == np.sign(sure + stake * rate)


@pytest.mark.parametrize("method", UNBIASED)
def test_a_first_success_has_its_full_weight(method):
    groups = np.tile([0.0, -0.01], (64, 2))
    groups[0] = [0.99, -0.01, 0.0, -0.01]
    found = (run := Run(method)).advantages(groups)
    assert (found[0, 0] - found[0, 1]) / (found[1, 0] - found[1, 1]) == approx(100, rel=1e-3) and run.clipped == 0


@pytest.mark.parametrize("rate", [0.02, 0.5])
@pytest.mark.parametrize("method", UNBIASED)
def test_one_reward_of_minus_1000_flattens_neither_its_step_nor_the_later_ones(method, rate):
    stream = (np.random.default_rng(0).random((8, 64, 4)) < rate).astype(float)
    stream[:, 1] = [0, 1, 0, 0]
    spoilt, clean = Run(method), Run(method)
    for step, groups in enumerate(stream):
        expected = clean.advantages(groups)
        groups[0, 0] -= 1000 * (step == 0)
        found = spoilt.advantages(groups)
        assert np.ptp(found[1]) == approx(np.ptp(expected[1]), rel=0.05) and np.abs(found).max() < 15
        assert spoilt.clipped == (step == 0) / groups.size


def test_a_negative_advantage_has_no_gradient_past_the_dual_clip():
    log_probs = torch.tensor([2.0, 10.0, 10.0]).log().requires_grad_()
    for loss in (losses.clipped, losses.sequence_clipped):
        ratios = losses.Ratios(log_probs, torch.zeros(3), [1, 1, 1], (0.8, 1.2), dual_clip=3.0)
        values, was_clipped = loss(ratios, torch.tensor([-1.0, -1.0, 1.0]))
        assert values.tolist() == approx([2, 3, -1.2]) and was_clipped.tolist() == [False, True, True]
        assert torch.autograd.grad(values.sum(), log_probs)[0].tolist() == approx([2, 0, 0])


def test_an_iterations_answers_are_split_evenly_over_its_updates(optimise, monkeypatch):
    sizes, update = [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, work, rate: sizes.append(len(work[0].rows)) or update(self, work, rate)
    )
    optimise("letter", algorithm="grpo", per_device_training_batch_size=15, max_steps=1, eval_fraction=0)
    assert sizes == [11, 11, 10]


def test_a_run_in_which_nothing_gets_a_reward_stops(optimise, assets, tmp_path):
    with pytest.raises(UserError, match=r"None of 24 answers got a reward: \S+:never returned None"):
        optimise("never")
    assert not (tmp_path / "out/actor").exists()
    data = {"data_path": assets / "pairs.jsonl", "max_answer_seq_len": 2, "max_eval_rows": 2}
    with pytest.raises(UserError, match="None of 8 answers got a reward"):
        tercet(
            "evaluate",
            model_name_or_path=assets / "sft",
            reward_function=function("never"),
            **data,
            output_dir=tmp_path / "e",
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "method", "sizes", "logged", "least_gain"),
    [("gamble", "dr_grpo", (32, 8), "tries", 0.0), ("two_scales", "grpo", (128, 4), "good", 0.05)],
)
def test_a_model_learns_a_rare_reward(tmp_path, reward, method, sizes, logged, least_gain):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Pick {number}."} for number in range(6144)])
    flags = {"actor_model_name_or_path": save_model(tmp_path / "model"), "data_path": prompts, "eval_fraction": 0}
    flags |= {"per_device_generation_batch_size": sizes[0], "num_generations": sizes[1], "max_answer_seq_len": 1}
    flags |= {"max_steps": 48, "actor_learning_rate": 3e-3, "missing_eos_penalty": 0, "kl_coef": 0}
    folder = tercet("rlhf", algorithm=method, reward_function=function(reward), **flags, output_dir=tmp_path / "out")
    shares = metrics(folder, f"logged/{logged}")
    assert np.mean(shares[-12:]) > np.mean(shares[:12]) + least_gain and summary(folder)["steps"] == 48
