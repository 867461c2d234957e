"""Signs that training is going wrong, in plain words."""

import math
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np

from tercet.training.step3_rlhf_finetuning.first_answers import UNSCORED_ANSWERS
from tercet.training.step3_rlhf_finetuning.planning import RLHFPlan
from tercet.training.step3_rlhf_finetuning.scorers import JUDGE
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.utils import distributed
from tercet.utils.log import warn
from tercet.utils.stats import count_distinct, sketch

MISMATCH_LIMIT = 0.05  # nats a token; bf16 rounding stays well below
FEWEST_ANSWERS = 8  # to speak of a pattern
LEAST_SPREAD, FLAT_ANSWERS = 0.02, 200  # a rare reward is often missing from a small step, but seldom from that many
USUAL_LENGTH = 100  # tokens in the answers for which --kl_warning is meant


def describe_answers(rollout: Rollout) -> dict[str, float]:
    own, answers = rollout.own, len(rollout)
    texts, actions = [(it.reasoning + it.text).strip() for it in own], [it.sample.answer for it in own]
    counts = [sum(map(len, actions)), sum(it.stopped for it in own), texts.count("")]
    tokens, stopped, empty, log_prob = distributed.total([*counts, sum(float(it.log_probs.sum()) for it in own)])
    pairs = sketch(np.concatenate([np.zeros(0, int), *((ids[:-1] << 32) + ids[1:] for ids in actions)]))
    return {
        "answers": answers,
        "answer_length": tokens / answers,
        "stop_rate": stopped / answers,
        "empty_rate": empty / answers,
        # The answers are the policy's own samples, so their mean surprise estimates its entropy without bias.
        "entropy": -log_prob / tokens,
        "distinct_answers": len(set(rollout.pooled([zlib.crc32(text.encode()) for text in texts]))) / answers,
        "diversity": min(count_distinct(distributed.gather(pairs)) / max(tokens - answers, 1), 1.0),
    } | _tool_use(rollout)


def _tool_use(rollout: Rollout) -> dict[str, float]:
    uses = [it.use for it in rollout.own if it.use]
    counts = [len(uses), sum(it.calls for it in uses), sum(len(it.errors) for it in uses)]
    answers, calls, errors = distributed.total(counts)
    return {"tool_calls": calls / answers, "tool_errors": errors / answers} if answers else {}


@dataclass
class Health:
    warnings: dict[str, str] = field(default_factory=dict)  # by symptom
    first_step: dict[str, float] = field(default_factory=dict)  # its metrics
    flat_answers: int = 0  # in the latest steps whose rewards were all alike
    scoring: list[str] = field(default_factory=list)  # the rewards that have given some training answer a score

    def watch(self, step: int, now: dict[str, float], start: dict[str, float] | None, plan: RLHFPlan) -> bool:
        """Warn of each symptom once, and say whether the policy may count as the best. `start` is for evaluations."""
        if start is None:
            start = self.first_step = self.first_step or now
            self.flat_answers = self.flat_answers + int(now["answers"]) if now["reward_spread"] < LEAST_SPREAD else 0
        # A function says what is right, and a second scorer is independent. A reward model may be exploited.
        trusted = plan.scorers.functions or JUDGE in plan.scorers.by_name or not plan.scorers.weights
        voucher = JUDGE if JUDGE in now else "reward" if trusted else ""
        right = now.get(voucher, -math.inf) >= start.get(voucher, 0.0)
        found = symptoms(now, start, math.inf if "teacher" in plan.roles else plan.flags.kl_warning, right)
        if self.flat_answers >= FLAT_ANSWERS:
            found["saturated"] = (
                f"Rewards are saturated: the last {self.flat_answers} answers got nearly the same score as the others "
                "in their step, so there is little to learn from. If they are right, stop here. If they are wrong, add "
                "easier prompts, or use a reward that tells them apart."
            )
        for symptom, text in found.items():
            self.warn(symptom, step, text)
        return not ("empty" in found or "repeated" in found or ("kl" in found and not right))

    def watch_rewards(self, step: int, scored: Collection[str], answers_so_far: int, plan: RLHFPlan) -> None:
        """Warn of a function that never applies, which the other rewards would hide."""
        self.scoring = sorted({*self.scoring, *scored})
        if step == plan.steps or answers_so_far >= UNSCORED_ANSWERS:
            for name, text in plan.scorers.without_scores([*self.scoring, JUDGE]).items():
                self.warn(f"{name} is None", step, text)

    def warn(self, symptom: str, step: int, text: str) -> None:
        """Only the first time that a symptom shows."""
        if symptom not in self.warnings:
            self.warnings[symptom] = f"Step {step}: {text}"
            warn(self.warnings[symptom])


def symptoms(now: Mapping[str, float], start: Mapping[str, float], kl_limit: float, right: bool) -> dict[str, str]:
    """What is newly wrong with these answers. If they are known to be `right`, they may be short or alike."""
    found = {}
    enough = now["answers"] >= FEWEST_ANSWERS
    shrunk = now["answer_length"] <= min(2.5, start["answer_length"] / 3) and not right
    if enough and (shrunk or now["empty_rate"] >= max(0.5, start["empty_rate"] + 0.3)):
        found["empty"] = (
            f"The policy is collapsing to empty answers: {now['empty_rate']:.0%} are empty, and they average "
            f"{now['answer_length']:.1f} tokens. Check whether the reward favours saying nothing, or raise --kl_coef."
        )
    elif enough and not right and any(now[name] < 0.3 * start[name] for name in ("distinct_answers", "diversity")):
        found["repeated"] = (
            f"The policy is collapsing to repeated answers: {now['distinct_answers']:.0%} of answers and "
            f"{now['diversity']:.0%} of token pairs are distinct. Raise --kl_coef, or lower --actor_learning_rate."
        )
    if now["kl"] > kl_limit * max(now["answer_length"] / USUAL_LENGTH, 1):
        found["kl"] = (
            f"KL is running away: {now['kl']:.1f} nats in an answer of {now['answer_length']:.0f} tokens. That far "
            "from its start, a policy often exploits its reward. Raise --kl_coef, set --kl_target, or lower "
            "--actor_learning_rate."
        )
    if now.get("unscored"):
        found["unscored"] = f"Every reward function returned None for {now['unscored']} answers, which are left out."
    for name in (name.removesuffix("/cut") for name in now if name.endswith("/cut")):
        found[f"{name} cuts"] = (
            f"{now[f'{name}/cut']} of {now['answers']} answers were too long for {name} with their prompts, so it "
            "scored only a part. Lower the length limits, or use a scorer with more positions."
        )
    if enough and now.get("masked", 0) > 0.5:
        found["masked"] = (
            f"{now['masked']:.0%} of answers never stopped, and are left out of the loss. Raise --max_answer_seq_len, "
            "or pass --mask_truncated_completions false --missing_eos_penalty 1."
        )
    if enough and now.get("tool_errors", 0) > now.get("tool_calls", 0) / 2:
        found["tools"] = (
            f"{now['tool_errors'] / now['tool_calls']:.0%} of tool calls fail. rollouts.jsonl has their results. If "
            "the model writes bad calls, teach it the form in step 1."
        )
    if now.get("sampler_mismatch", 0.0) > MISMATCH_LIMIT:
        found["mismatch"] = (
            f"Sampler mismatch: the sampler and the trainer disagree by {now['sampler_mismatch']:.3f} nats a token, "
            "so updates are biased. Turn off --actor_dropout, or try --dtype fp32."
        )
    return found
