"""Checks on a run's first iterations, for settings under which it could only learn the wrong thing."""

from tercet.training.step3_rlhf_finetuning.planning import RLHFPlan
from tercet.training.step3_rlhf_finetuning.trajectory import Rollout
from tercet.utils import distributed
from tercet.utils.errors import UserError

UNSCORED_ANSWERS = 200  # a function may not apply to a small step's rows, but seldom misses that many


def check_answer_limit(rollout: Rollout, plan: RLHFPlan) -> str | None:
    """If the limit cuts most answers, training would mainly teach brevity. Returns a warning, or stops the run.

    A base model has yet to learn to stop, and whoever sets a limit may want short answers, so those runs go on.
    """
    limit, contract = plan.generation.answer_tokens, plan.contract
    share = distributed.total(sum(not it.stopped and len(it.ids) >= limit for it in rollout.own)) / len(rollout)
    if share <= 0.5 or contract.objective != "chat" or not plan.scorers.weights:
        return None
    cause = f"{share:.0%} of the first answers were cut at the limit of {limit} tokens"
    if plan.has_default_answer_limit and contract.is_a_chat_models_own:
        raise UserError(
            f"{cause}, which is a default. Training would teach this model to say less, not to be right. Set "
            f"--max_answer_seq_len: to {limit} if short answers are what you want, or else higher, as far as the "
            "model has positions. --dry_run then advises flags with which that fits."
        )
    return f"{cause}, so training will mostly teach the model to stop sooner. Raise --max_answer_seq_len to avoid that."


def require_some_reward(answers_so_far: int, is_last_step: bool, plan: RLHFPlan) -> None:
    """For a run in which no answer has had a reward yet."""
    if is_last_step or answers_so_far >= UNSCORED_ANSWERS:
        raise UserError(plan.scorers.no_reward_message(answers_so_far))
