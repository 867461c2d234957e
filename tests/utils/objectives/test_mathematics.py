"""Losses, advantages and statistics against cases worked by hand."""

import math

import numpy as np
import pytest
import torch
from pytest import approx

from tercet.utils import stats
from tercet.utils.objectives import advantages, losses


def array(*values):
    return np.array(values, dtype=np.float32)


def test_the_score_lands_on_the_stop_token():
    assert advantages.token_rewards(2.0, array(1, -2, 4), 0.5).tolist() == [-0.5, 1.0, 0.0]


def test_gae():
    # Errors: 0 + 0.9 * 0.2 - 0.5 = -0.32; 0 + 0.9 * 0.4 - 0.2 = 0.16; 1 + 0 - 0.4 = 0.6. They decay by 0.45.
    found = advantages.gae(array(0, 0, 1), array(0.5, 0.2, 0.4), gamma=0.9, lam=0.5)
    assert found.tolist() == approx([-0.32 + 0.45 * 0.43, 0.16 + 0.45 * 0.6, 0.6])
    assert advantages.gae(array(3), array(1), 1, 1).tolist() == [2]


def test_groups_leave_out_answers_without_a_score_and_tie_exactly():
    scores = np.array([[1, np.nan, 3], [np.nan] * 3, [np.nan, 5, np.nan], [0.1] * 3])
    assert advantages.leave_one_out(scores).tolist() == [[-2, 0, 2], *[[0, 0, 0]] * 3]
    assert advantages.group_relative(scores, "group")[0] == approx([-(0.5**0.5), 0, 0.5**0.5], abs=1e-4)
    gains = [advantages.amplification(advantages.group_relative(it, "group"), it) for it in (scores, scores[1:])]
    assert gains == approx([0.5**0.5 / 2, 1], abs=1e-4)


def test_group_advantages():
    scores = array([1, 2, 6], [4, 4, 4])
    assert advantages.leave_one_out(scores).tolist() == [[-3, -1.5, 4.5], [0, 0, 0]]
    assert advantages.group_relative(scores, "group").ravel() == approx(
        np.array([-2, -1, 3, 0, 0, 0]) / 7**0.5, abs=1e-4
    )


def test_other_scales_and_ties():
    scores = np.array([[1.0, 3], [6, 6]])  # the batch's deviation is the root of 18 / 3
    assert advantages.group_relative(scores, "none").tolist() == [[-1, 1], [0, 0]]
    assert advantages.group_relative(scores, "batch")[0] == approx([-(6**-0.5), 6**-0.5], abs=1e-4)
    assert advantages.tied(scores).tolist() == [False, True]


def test_the_final_reward_reaches_the_start_of_a_long_answer():
    assert [advantages.policy_lambda(it) for it in (1, 20, 100)] == approx([0.95, 0.95, 0.99])
    rewards = advantages.token_rewards(1.0, np.zeros(2000, np.float32), 0)
    assert advantages.gae(rewards, 0 * rewards, 1, advantages.policy_lambda(2000))[0] == approx(1 / math.e, rel=1e-3)


def test_ways_to_average():
    expected = {
        "token": [1 / 8] * 3,
        "answer": [1 / 3, 1 / 9, 1 / 12],
        "prompt": [1 / 2, 1 / 14, 1 / 14],
        "limit": [1 / 30] * 3,
    }
    for name, weights in expected.items():
        assert losses.token_weights(name, np.array([1.0, 3, 4]), np.array([5, 2, 2]), 10) == approx(weights)


def test_policy_loss_clips_only_gains():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5]).log().requires_grad_()
    loss, clipped = losses.clipped(
        losses.Ratios(log_probs, torch.zeros(4), [4], (0.8, 1.2)), torch.tensor([1.0, -1, 1, -1])
    )
    loss.sum().backward()
    assert loss.tolist() == approx([-1.2, 1.5, -0.5, 0.8])
    assert clipped.tolist() == [True, False, False, True]
    assert log_probs.grad.tolist() == approx([0, 1.5, -0.5, 0])


def test_value_loss_takes_the_worse_of_clipped_and_not():
    loss = losses.value_loss(torch.tensor([1.0, -1.0]), torch.zeros(2), torch.ones(2), 0.2)
    assert loss.tolist() == approx([0.32, 2.0])


def test_pair_losses():
    found = losses.reward_loss(torch.tensor([1.0, -50.0]), torch.tensor([1.0, 50.0]), centring=0.01)
    assert found.tolist() == approx([math.log(2) + 0.04, 100])
    margins = losses.dpo_margins(torch.tensor([-1.0, -5.0]), torch.tensor([-2.0, -4.0]), beta=0.5)
    assert margins.tolist() == [1.0]
    assert losses.preference_loss(margins, 0.1).item() == approx(0.9 * 0.313262 + 0.1 * 1.313262, abs=1e-6)


def test_the_kl_loss_has_the_gradient_of_kl():
    logits, reference = torch.tensor([0.3, -1.0, 2.0], requires_grad=True), torch.tensor([0.2, 0.5, 0.3]).log()
    log_probs = logits.log_softmax(0)
    true = torch.autograd.grad((log_probs.exp() * (log_probs - reference)).sum(), logits, retain_graph=True)
    estimated = torch.autograd.grad((log_probs.exp().detach() * losses.kl_loss(log_probs, reference)).sum(), logits)
    torch.testing.assert_close(true, estimated)


@pytest.mark.parametrize(("rate", "count", "interval"), [(0.5, 100, [0.4038, 0.5962]), (1.0, 10, [0.7225, 1.0])])
def test_wilson_interval(rate, count, interval):
    assert stats.wilson_interval(rate, count) == approx(interval, abs=1e-4)


@pytest.mark.parametrize(("distinct", "tolerance"), [(0, 0), (1, 0), (3000, 0), (300_000, 0.05)])
def test_distinct_keys_are_counted_alike_however_they_are_shared_out(distinct, tolerance):
    keys = np.random.default_rng(0).permutation(np.repeat(np.arange(distinct) << 32, 2))
    counts = {stats.count_distinct(list(map(stats.sketch, np.array_split(keys, ranks)))) for ranks in (1, 3, 64)}
    assert len(counts) == 1 and counts.pop() == approx(distinct, rel=tolerance)


def test_running_moments():
    moments = stats.RunningMoments()
    moments.add([3.0, 3.0])
    assert moments.standardise([3.0]).tolist() == [0]
    moments.add([7.0, 7.0])
    assert moments.standardise([3.0, 9.0]).tolist() == approx([-1, 2])


def test_running_moments_are_exact_without_outliers_and_ignore_those():
    values = np.random.default_rng(0).random(3000)
    for spoilt in (values, np.r_[-1000, values[:1500], 1e6, values[1500:]]):
        moments = stats.RunningMoments()
        for part in np.array_split(spoilt, 750):
            moments.add(part.tolist())
        assert moments.standardise(values) == approx((values - values.mean()) / values.std())


def test_rare_successes_are_no_outliers():
    moments = stats.RunningMoments()
    moments.add([0.0] * 99 + [1.0])
    assert moments.standardise([1.0]) == approx([99**0.5])
