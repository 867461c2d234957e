"""The flags of `tercet generate` and `tercet evaluate`."""

from dataclasses import dataclass
from pathlib import Path

from tercet.training.step3_rlhf_finetuning.answer_flags import AnswerFlags, ExamFlags
from tercet.utils.errors import UserError
from tercet.utils.options.flags import Fraction, Neutral, NonNegative, Positive, Settings, Share, SplitFlags, ZeroStage


@dataclass(frozen=True, kw_only=True)
class InferenceFlags(AnswerFlags):
    section = "rlhf"

    # General
    overwrite: Neutral[bool] = False
    """Replace what this command has written there under other flags."""

    # Memory
    per_device_generation_batch_size: Neutral[Positive[int | None]] = None
    """Answers that a device decodes at once, if its memory allows. Default: 512 on a GPU, 128 on a CPU."""
    zero_stage: Neutral[ZeroStage] = 0
    """3 shards the models over the ranks: slow, for those that do not fit one device."""


@dataclass(frozen=True, kw_only=True)
class GenerateFlags(InferenceFlags):
    """Answer every row's prompt, into a JSON Lines file. The same command again resumes."""

    # General
    output_path: Neutral[str]
    """The file to write."""

    # Models
    model_name_or_path: Neutral[str]
    """A folder, a hub id, a checkpoint, or a run's folder."""

    # Answers
    max_new_tokens: Positive[int | None] = None
    """Most tokens in an answer. Default: 512, or more if the data's answers need it or the model reasons."""
    temperature: NonNegative[float] = 1.0
    """Answers are sampled at this temperature. 0 is greedy."""
    top_k: Positive[int | None] = None
    """Sample among the k likeliest tokens."""
    top_p: Positive[Share[float]] = 1.0
    """Sample among the likeliest tokens that make up this probability."""
    num_generations: Positive[int] = 1
    """Answers to each prompt, each on a line of its own."""

    # Rewards
    keep_best: bool = False
    """Write only each prompt's answer with the highest reward. One that stopped by itself comes first."""
    preference_pairs: bool = False
    """Write each prompt's best and worst answer as a pair, unless their rewards are equal."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.keep_best and self.preference_pairs:
            raise UserError("Give --keep_best or --preference_pairs, not both.")
        if self.chooses and (self.num_generations < 2 or not self.may_have_rewards):
            raise UserError("Choosing among answers needs a reward, and --num_generations 2 or more.")
        if self.num_generations > 1 and not self.temperature:
            raise UserError("--temperature 0 gives one answer to a prompt. Drop --num_generations.")

    @property
    def chooses(self) -> bool:
        return self.keep_best or self.preference_pairs

    @property
    def folder(self) -> str:
        return str(Path(self.output_path).parent)


@dataclass(frozen=True, kw_only=True)
class EvaluateFlags(InferenceFlags, ExamFlags):
    """Score models' answers to the same prompts, and give step 3's verdict on each against the first."""

    # General
    output_dir: Neutral[str]
    """Where summary.json, outcomes.jsonl and report.html go."""

    # Models
    model_name_or_path: Neutral[tuple[str, ...]]
    """Folders, hub ids, checkpoints or runs' folders. Their tokenizers may differ."""

    # Evaluation
    eval_data_path: Neutral[tuple[str, ...]] = ()
    """The rows to take in place of --data_path, as under a training recipe."""
    eval_fraction: Neutral[Fraction[float]] = 0.0
    """Take only the prompts that training holds out at this share. Default: all, or under --config, training's."""

    @classmethod
    def implied(cls, settings: Settings) -> Settings:
        found = {"data_path": settings["eval_data_path"]} if "eval_data_path" in settings else {}
        return found | ({"eval_fraction": [str(SplitFlags.eval_fraction)]} if "config" in settings else {})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model_name_or_path:
            raise UserError("--model_name_or_path needs at least one model.")

    @property
    def folder(self) -> str:
        return self.output_dir
