"""The flags that step 3 shares with `tercet generate` and `tercet evaluate`."""

import math
from dataclasses import dataclass

from tercet.utils.errors import UserError
from tercet.utils.options.flags import JobFlags, Neutral, NonNegative, Positive, SplitFlags


@dataclass(frozen=True, kw_only=True)
class AnswerFlags(JobFlags):
    """How prompts are answered, and how the answers are scored."""

    # Answers
    max_prompt_seq_len: Neutral[Positive[int | None]] = None
    """Most tokens in a prompt. Default: enough for nearly all prompts, within the models' positions."""
    temperature: Positive[float] = 1.0
    """Answers are sampled from the whole distribution at this temperature."""
    stop_strings: tuple[str, ...] = ()
    """A turn also ends with the token that completes one of these."""

    # Rewards
    reward_model_name_or_path: Neutral[tuple[str, ...]] = ()
    """Step 2 models or sequence classifiers that give rewards."""
    reward_label: str | None = None
    """Of a classifier with several classes, the one whose logit is the score."""
    reward_function: Neutral[tuple[str, ...]] = ()
    """FILE:NAME or MODULE:NAME of Python functions f(prompts, completions, **columns) -> list[float]."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each reward, models first and then functions. Default: 1."""
    reward_timeout: Neutral[Positive[float]] = 900
    """Seconds that one call of a reward function may take, or resetting the environments."""

    # Tools
    tools: Neutral[tuple[str, ...]] = ()
    """FILE:NAME of Python functions that the model may call, with type hints and Google-style docstrings."""
    environment: Neutral[str | None] = None
    """FILE:CLASS of an environment: reset(**row), optionally get_reward(), and tools as public methods."""
    max_turns: Positive[int] = 8
    """Most turns of the model in one answer."""
    tool_timeout: Neutral[Positive[float]] = 30
    """Seconds after which a call's result is an error."""
    max_tool_result_chars: Positive[int] = 2000
    """A longer result is cut."""

    def __post_init__(self) -> None:
        super().__post_init__()
        rewards = len(self.reward_models) + len(self.reward_function)
        if self.reward_weights and (
            len(self.reward_weights) != rewards or not all(map(math.isfinite, self.reward_weights))
        ):
            raise UserError(f"--reward_weights needs one number for each reward: {rewards} in all.")
        if "" in self.stop_strings:
            raise UserError("--stop_strings has an empty string, which would end every answer at once.")

    @property
    def reward_models(self) -> tuple[str, ...]:
        return self.reward_model_name_or_path

    @property
    def may_have_rewards(self) -> bool:
        """Only an environment's code shows whether it gives one."""
        return bool(self.reward_models or self.reward_function or self.environment)

    @property
    def judges(self) -> tuple[str | None, str | None, str | None]:
        """The second scorer's model, label and function."""
        return None, None, None

    @property
    def asked_accuracy_reward(self) -> str | None:
        """Where accuracy is not measured, no reward is chosen for it."""
        return "none"


@dataclass(frozen=True, kw_only=True)
class ExamFlags(AnswerFlags, SplitFlags):
    """How a policy is measured on held-out prompts."""

    # Answers
    max_answer_seq_len: Positive[int | None] = None
    """Most tokens in an answer. Default: 512, or more if the data's answers need it or the model reasons."""

    # Rewards
    accuracy_reward: str | None = None
    """The name of the reward that says whether an answer is right, or none. Default: chosen by name, and logged."""

    # Evaluation
    max_eval_rows: Neutral[Positive[int]] = 256
    """Evaluate on at most this many held-out prompts."""
    eval_temperature: NonNegative[float | None] = None
    """Held-out prompts are answered at this temperature. 0 is greedy. Default: --temperature."""
    eval_num_generations: Positive[int | None] = None
    """Answers to each held-out prompt: the k of avg@k and pass@k. Default: 4 if only code gives rewards, else 1."""
    judge_model_name_or_path: Neutral[str | None] = None
    """A second scorer, never trained against, that shows whether gains in reward are real."""
    judge_label: str | None = None
    """As --reward_label, for the second scorer."""
    judge_function: Neutral[str | None] = None
    """FILE:NAME of a function as the second scorer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.judge_model_name_or_path and self.judge_function:
            raise UserError("Give one second scorer: --judge_model_name_or_path or --judge_function.")
        if self.eval_temperature == 0 and (self.eval_num_generations or 1) > 1:
            raise UserError("--eval_temperature 0 gives one answer to a prompt. Drop --eval_num_generations.")

    @property
    def judges(self) -> tuple[str | None, str | None, str | None]:
        return self.judge_model_name_or_path, self.judge_label, self.judge_function

    @property
    def asked_accuracy_reward(self) -> str | None:
        return self.accuracy_reward

    @property
    def answers_per_held_out_prompt(self) -> int:
        only_code = self.may_have_rewards and not self.reward_models
        return self.eval_num_generations or (4 if only_code and self.eval_temperature != 0 else 1)
