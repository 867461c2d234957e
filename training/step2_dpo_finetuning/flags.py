"""DPO's flags."""

from dataclasses import dataclass
from typing import ClassVar

from tercet.utils.options.flags import Fraction, Neutral, NonNegative, OneModelFlags, Positive


@dataclass(frozen=True, kw_only=True)
class DPOFlags(OneModelFlags):
    """Direct preference optimisation: train a policy on preference pairs, with no reward model."""

    stage = "dpo"
    rates_when_wide: ClassVar = {"learning_rate": 1e-6}

    per_device_train_batch_size: Neutral[Positive[int]] = 8
    """Pairs on each device in a micro-batch."""
    learning_rate: NonNegative[float | None] = None
    """The peak learning rate. Default: 1e-6, and up to 4 times that for a narrow model."""
    lora_learning_rate: NonNegative[float] = 1e-5
    """The peak learning rate under LoRA."""

    # Method
    beta: Positive[float] = 0.1
    """How strongly the policy is held to its start."""
    label_smoothing: Fraction[float] = 0.0
    """The assumed share of pairs whose labels are flipped."""

    # Memory
    offload_reference_model: Neutral[bool] = False
    """Keep the reference model's weights in CPU memory."""
