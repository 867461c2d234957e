"""Stand-ins for the few values on which a run's course depends. Every other value that the host reads is zero."""

import numpy as np

from tercet.training.step3_rlhf_finetuning.rewards import Rewards
from tercet.utils.models import verify
from tercet.utils.models.head import LogitCurve
from tests.nullgpu.patching import around, replace


def install():
    replace(verify, "_check_head", _take_the_head_from_the_config)

    @around(Rewards, "__call__")
    def right_and_wrong_in_turn(score, *args, **kwargs):
        """So that no group is tied, and every answer is trained on. The user's functions still run."""
        scores = score(*args, **kwargs)
        scores.values = {name: np.arange(len(values)) % 2.0 for name, values in scores.values.items()}
        return scores


def _take_the_head_from_the_config(policy):
    policy.curve = LogitCurve(cap=getattr(policy.model.config.get_text_config(), "final_logit_softcapping", None))
