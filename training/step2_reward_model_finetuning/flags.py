"""Step 2's flags."""

from dataclasses import dataclass

from tercet.utils.errors import UserError
from tercet.utils.options.flags import DataFlags, Neutral, NonNegative, OneModelFlags, Positive


@dataclass(frozen=True, kw_only=True)
class RewardFlags(OneModelFlags):
    """Step 2: train a reward model on preference pairs."""

    stage = "reward"

    per_device_train_batch_size: Neutral[Positive[int]] = 8
    """Pairs on each device in a micro-batch."""

    # Method
    center_rewards_coefficient: NonNegative[float] = 0.01
    """Weight of the loss term that keeps scores near zero."""

    # Evaluation
    eval_iters: Neutral[Positive[int | None]] = None
    """Evaluate at most this many batches of --per_device_eval_batch_size pairs on each device."""

    # From DeepSpeed-Chat
    num_padding_at_beginning: Neutral[int | None] = None
    """Accepted from DeepSpeed-Chat; changes nothing."""


@dataclass(frozen=True, kw_only=True)
class ScoreFlags(DataFlags):
    """Print a reward model's raw scores for a pair, one sample or a file. Without any, it scores two built-in pairs."""

    # Models
    model_name_or_path: str
    """A step 2 model, DeepSpeed-Chat's, or any sequence classifier."""
    reward_label: str | None = None
    """Of a classifier with several classes, the one whose logit is the score."""

    # Data
    prompt: str | None = None
    """The prompt of a pair or a sample."""
    answer: str | None = None
    """One answer to --prompt."""
    chosen: str | None = None
    """The better answer to --prompt."""
    rejected: str | None = None
    """The worse answer to --prompt."""
    data_path: tuple[str, ...] = ()
    """Score every row of these files, and print a JSON line for each."""

    # From DeepSpeed-Chat
    num_padding_at_beginning: int | None = None
    """Accepted from DeepSpeed-Chat; changes nothing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        given = {name for name in ("prompt", "answer", "chosen", "rejected", "data_path") if getattr(self, name)}
        if given not in (set(), {"data_path"}, {"prompt", "answer"}, {"prompt", "chosen", "rejected"}):
            raise UserError("Give --prompt with --answer, --prompt with --chosen and --rejected, or --data_path.")
