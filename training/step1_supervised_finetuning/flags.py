"""Step 1's flags."""

from dataclasses import dataclass

from tercet.utils.errors import UserError
from tercet.utils.options.flags import Fraction, Neutral, OneModelFlags, Positive


@dataclass(frozen=True, kw_only=True)
class SFTFlags(OneModelFlags):
    """Step 1: fine-tune a model on answers, or on plain text."""

    stage = "sft"

    # Data
    sft_only_data_path: Neutral[tuple[str, ...]] = ()
    """More data, all of which goes to step 1 whatever --data_split says."""

    # Method
    train_on_prompts: bool = False
    """Put prompts in the loss too, not only answers."""
    join_lines: bool = False
    """With --objective text: join lines into full blocks of --max_seq_len tokens."""
    mask_fraction: Fraction[float] = 0.3
    """With --objective denoise: the share of tokens that is masked."""
    mean_span_length: Positive[float] = 3.5
    """With --objective denoise: the mean of the Poisson distribution of span lengths, in tokens."""

    # Tokens and templates
    language_code: str | None = None
    """For mBART: the language of the text, such as en_XX."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.join_lines and self.objective != "text":
            raise UserError("--join_lines needs --objective text.")
