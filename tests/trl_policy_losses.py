"""Prints TRL's policy loss and its gradient's norm for each case in a file: `trl_policy_losses.py MODEL CASES`."""

import json
import sys
import tempfile

import datasets
import torch
from torch.nn.utils.rnn import pad_sequence

from scripts.bench.peers import TRL_CURRENT, use_trl
from tests.support import read_rows

use_trl(TRL_CURRENT)
import trl  # noqa: E402


def padded(rows, side="right"):
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_side=side)


def measured(model, case):
    settings = {"output_dir": tempfile.mkdtemp(), "use_cpu": True, "bf16": False, "report_to": "none", "beta": 0.0}
    config = trl.GRPOConfig(**settings, **case["config"], gradient_checkpointing=False)
    data = datasets.Dataset.from_list([{"prompt": "a"}])
    trainer = trl.GRPOTrainer(model, lambda **_: None, config, train_dataset=data)
    trainer.current_gradient_accumulation_steps = 1
    # The correction is made where vLLM has sampled, which here only these settings show.
    vars(trainer).update(use_vllm=True, vllm_importance_sampling_correction=True)
    vars(trainer).update(vllm_importance_sampling_mode="token_truncate", vllm_importance_sampling_clip_max=2.0)
    vars(trainer).update(vllm_importance_sampling_clip_min=None)
    inputs = {
        "prompt_ids": padded(case["prompts"], "left"),
        "prompt_mask": padded([[1] * len(it) for it in case["prompts"]], "left"),
        "completion_ids": padded(case["answers"]),
        "completion_mask": padded([[1] * len(it) for it in case["answers"]]),
        "advantages": torch.tensor(case["advantages"]),
        "old_per_token_logps": padded(case["old"]),
        "sampling_per_token_logps": padded(case["sampled"]),
        "num_items_in_batch": torch.tensor(float(sum(map(len, case["answers"])))),
    }
    (loss := trainer.compute_loss(trainer.model.train(), inputs)).backward()
    return [loss.item(), torch.nn.utils.get_total_norm([it.grad for it in trainer.model.parameters()]).item()]


if __name__ == "__main__":
    print("losses", json.dumps([measured(sys.argv[1], case) for case in read_rows(sys.argv[2])]))
