"""Two whole iterations of each method, written out in plain torch. Tercet's gradients must be these."""

import copy
import itertools

import numpy as np
import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support import function, read_rows, stage_flags, tercet

ANSWERS, GROUP, UPDATE, EPOCHS, SEED = 8, 4, 4, 2, 1234
KL, PENALTY, CLIP_REWARD, CLIP, CLIP_VALUE, GAMMA, LAMBDA, TEMPERATURE = 0.5, 0.7, 0.1, 0.02, 0.02, 0.97, 0.9, 0.8
ADAM = {"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-2, "weight_decay": 0.0}
TERMS = {
    "ppo": ["kl", "reward clip", "ratio clip", "penalty", "value scaling", "value clip", "centring", "lambda"],
    "grpo": ["kl", "reward clip", "ratio clip", "penalty", "group scaling"],
    "rloo": ["kl", "reward clip", "ratio clip", "penalty"],
}


def log_probs(model, answer):
    ids = torch.tensor(answer["prompt_ids"] + answer["answer_ids"])
    logits = model(ids[None]).logits[0, len(answer["prompt_ids"]) - 1 : -1] / TEMPERATURE
    return logits.log_softmax(-1).gather(1, torch.tensor(answer["answer_ids"])[:, None])[:, 0]


def values(critic, answer):
    ids = torch.tensor([answer["prompt_ids"] + answer["answer_ids"]])
    return critic.score(critic.model(ids).last_hidden_state)[0, len(answer["prompt_ids"]) - 1 : -1, 0]


def against_the_others(scores):
    groups = scores.view(-1, GROUP)
    return (groups - (groups.sum(1, keepdim=True) - groups) / (GROUP - 1)).flatten()


def without_record_lows(rewards, shortfalls, deviation):
    """`shortfalls` gets those of these rewards."""
    medians = [min(np.median(rewards), sorted(group)[GROUP // 2]) for group in np.reshape(rewards, (-1, GROUP))]
    own = np.repeat(medians, GROUP) - rewards
    shortfalls += own.tolist()
    limit = max(CLIP_REWARD * deviation, sorted(shortfalls)[-2])
    return [
        it + gap - (2 * limit - limit**2 / gap) if gap > limit else it for it, gap in zip(rewards, own, strict=True)
    ]


def generalised(rewards, value, lam):
    advantages, following, running = torch.zeros_like(rewards), 0.0, 0.0
    for at in reversed(range(len(rewards))):
        running = advantages[at] = rewards[at] + GAMMA * following - value[at] + GAMMA * lam * running
        following = value[at]
    return advantages


def reference_gradients(method, assets, iterations, without=None):
    """The gradient of every optimizer step, on the answers that Tercet sampled."""
    actor = transformers.AutoModelForCausalLM.from_pretrained(assets / "sft")
    critic = transformers.AutoModelForSequenceClassification.from_pretrained(assets / "reward")
    start, seen, shortfalls, units, gradients = copy.deepcopy(actor), [], [], None, []
    optimizers = {model: torch.optim.AdamW(model.parameters(), **ADAM) for model in (actor, critic)}
    kl, clip = KL * (without != "kl"), 9 if without == "ratio clip" else CLIP

    def descend(model, losses):
        model.zero_grad()
        torch.cat(losses).mean().backward()
        gradients.append(flattened(optimizers[model]))
        optimizers[model].step()

    for number, answers in enumerate(iterations, 1):
        with torch.no_grad():
            seen += (rewards := [answer["reward"] for answer in answers])
            rewards = rewards if without == "reward clip" else without_record_lows(rewards, shortfalls, np.std(seen))
            scores = ((torch.tensor(rewards) - np.mean(seen)) / np.std(seen)).float()
            penalties = torch.tensor([PENALTY * (without != "penalty") * (not it["stopped"]) for it in answers])
            old, anchor = ([log_probs(model, answer) for answer in answers] for model in (actor, start))
            kl_in_loss = 0.0
            if method == "ppo":
                raw = [values(critic, answer) for answer in answers]
                units = units or (torch.cat(raw).mean(), torch.cat(raw).std(correction=0))
                units = (0, 1) if without == "value scaling" else units
                old_values, advantages = [(it - units[0]) / units[1] for it in raw], []
                for at, value in enumerate(old_values):
                    per_token = -kl * (old[at] - anchor[at])
                    per_token[-1] += scores[at] - penalties[at]
                    advantages.append(generalised(per_token, value, 1 if without == "lambda" else LAMBDA))
                returns = [advantage + value for advantage, value in zip(advantages, old_values, strict=True)]
                advantages = [it - torch.cat(advantages).mean() * (without != "centring") for it in advantages]
            elif method == "rloo":
                drift = torch.stack([(mine - theirs).sum() for mine, theirs in zip(old, anchor, strict=True)])
                advantages = against_the_others(scores - penalties - kl * drift)
            else:
                groups, plain = scores.view(-1, GROUP), against_the_others(scores)
                spread = 1 if without == "group scaling" else groups.std(1, keepdim=True) + 1e-8
                normalised = ((groups - groups.mean(1, keepdim=True)) / spread).flatten()
                gain = normalised @ plain / (plain @ plain)
                advantages, kl_in_loss = normalised - gain * against_the_others(penalties), gain * kl

        shuffler = np.random.default_rng([SEED, number, 1])
        for chosen in itertools.chain(*(shuffler.permutation(ANSWERS).reshape(-1, UPDATE) for _ in range(EPOCHS))):
            losses = []
            for at in chosen:
                new = log_probs(actor, answers[at])
                ratio = (new - old[at]).exp()
                surrogate = torch.minimum(advantages[at] * ratio, advantages[at] * ratio.clamp(1 - clip, 1 + clip))
                losses.append(kl_in_loss * (new - anchor[at]) ** 2 / 2 - surrogate)
            descend(actor, losses)
            if method == "ppo":
                losses, reach = [], 99 if without == "value clip" else CLIP_VALUE
                for at in chosen:
                    new = (values(critic, answers[at]) - units[0]) / units[1]
                    near = old_values[at] + (new - old_values[at]).clamp(-reach, reach)
                    losses.append(torch.maximum((new - returns[at]) ** 2, (near - returns[at]) ** 2) / 2)
                descend(critic, losses)
    return gradients


def flattened(optimizer):
    """The matrices' gradients, then the vectors'."""
    weights = sorted((it for group in optimizer.param_groups for it in group["params"]), key=lambda it: it.ndim < 2)
    return torch.cat([weight.grad.flatten() for weight in weights])


@pytest.fixture(scope="module", params=TERMS)
def run(request, assets, tmp_path_factory):
    """A method, the answers of its iterations, and Tercet's gradients."""
    folder, gradients = tmp_path_factory.mktemp("run"), []
    flags = {
        "algorithm": request.param,
        "reward_function": function("letter_with_a_failure"),
        **{"num_generations": GROUP, "per_device_generation_batch_size": ANSWERS // GROUP, "max_steps": 2},
        **{"per_device_training_batch_size": UPDATE, "ppo_epochs": EPOCHS, "eval_fraction": 0, "seed": SEED},
        **{"kl_coef": KL, "missing_eos_penalty": PENALTY, "clip_reward": CLIP_REWARD, "clip_range": CLIP},
        **{"clip_range_value": CLIP_VALUE, "gamma": GAMMA, "lam": LAMBDA, "temperature": TEMPERATURE},
        **{"actor_learning_rate": ADAM["lr"], "critic_learning_rate": ADAM["lr"], "adam_epsilon": ADAM["eps"]},
        **{"lr_scheduler_type": "constant", "max_grad_norm": 1e9, "max_answer_seq_len": 8},
    }
    with register_optimizer_step_pre_hook(lambda optimizer, *_: gradients.append(flattened(optimizer))):
        tercet("rlhf", **stage_flags("rlhf", assets, output_dir=folder, **flags))
    answers = read_rows(folder / "rollouts.jsonl")
    return request.param, [answers[:ANSWERS], answers[ANSWERS:]], gradients


def worst_gap(found, expected):
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, expected, strict=True))


def test_every_gradient_is_the_references(run, assets):
    method, iterations, gradients = run
    assert len(gradients) == 2 * EPOCHS * ANSWERS // UPDATE * (1 + (method == "ppo"))
    assert worst_gap(gradients, reference_gradients(method, assets, iterations)) < 1e-3


def test_without_any_one_term_it_is_not(run, assets):
    method, iterations, gradients = run
    gaps = {term: worst_gap(gradients, reference_gradients(method, assets, iterations, term)) for term in TERMS[method]}
    assert min(gaps.values()) > 1e-2, gaps
