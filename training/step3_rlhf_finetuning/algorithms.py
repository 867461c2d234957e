"""The methods. Each is a way to estimate advantages, a place for the KL term, and defaults for some flags."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Algorithm:
    estimator: Literal["gae", "group_relative", "leave_one_out"] = "group_relative"
    kl_in: Literal["reward", "loss"] = "loss"
    defaults: dict[str, object] = field(default_factory=dict)

    @property
    def has_critic(self) -> bool:
        """The other estimators compare the answers in a group."""
        return self.estimator == "gae"


Name = Literal["ppo", "grpo", "rloo", "dapo", "dr_grpo", "gspo", "cispo", "distill"]

_CHECKABLE = {"kl_coef": 0, "num_generations": 8}
_MIXED_AND_WHOLE = {"dynamic_sampling": True, "mask_truncated_completions": True, "missing_eos_penalty": 0}
_ONE_RATIO = {"policy_loss": "sequence_clipped", "clip_range": 3e-4, "clip_range_high": 4e-4}

PRESETS: dict[str, Algorithm] = {
    "ppo": Algorithm("gae", kl_in="reward"),
    "grpo": Algorithm(),
    "rloo": Algorithm("leave_one_out", kl_in="reward"),
    "dapo": Algorithm(defaults=_CHECKABLE | _MIXED_AND_WHOLE | {"clip_range_high": 0.28}),
    "dr_grpo": Algorithm(defaults=_CHECKABLE | {"scale_rewards": "none", "loss_aggregation": "limit"}),
    "gspo": Algorithm(defaults=_CHECKABLE | _ONE_RATIO | {"loss_aggregation": "answer"}),
    "cispo": Algorithm(defaults=_CHECKABLE | {"policy_loss": "capped_weight", "clip_range_high": 4}),
    "distill": Algorithm(defaults={"kl_coef": 0, "missing_eos_penalty": 0}),
}
