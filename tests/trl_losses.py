"""Prints TRL's losses for one batch of all the rows in a file: `trl_losses.py ASSETS POLICY`.

TRL gets the text and does its own tokenising and masking. DPO compares POLICY with step 1's model.
"""

import json
import sys
import tempfile
from pathlib import Path

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from scripts.bench.peers import TRL_WITH_PPO, use_trl
from tests.support import read_rows

use_trl(TRL_WITH_PPO)
import trl  # noqa: E402


def loss(trainer):
    batch = trainer.data_collator(list(trainer.train_dataset))
    with torch.no_grad():
        return trainer.compute_loss(trainer.model, batch).item()


if __name__ == "__main__":
    assets, policy = map(Path, sys.argv[1:])
    rows = [
        {name: [{"role": "user" if name == "prompt" else "assistant", "content": text}] for name, text in row.items()}
        for row in read_rows(assets / "pairs.jsonl")
    ]
    pairs = datasets.Dataset.from_list(rows)
    answers = pairs.remove_columns("rejected").rename_column("chosen", "completion")
    settings = {"output_dir": tempfile.mkdtemp(), "use_cpu": True, "bf16": False, "report_to": "none"}
    sft, trained = (AutoModelForCausalLM.from_pretrained(it) for it in (assets / "sft", policy))
    scorer = AutoModelForSequenceClassification.from_pretrained(assets / "reward")
    tokenizer, scorers = ({"processing_class": AutoTokenizer.from_pretrained(assets / it)} for it in ("sft", "reward"))
    dpo = trl.DPOConfig(**settings, beta=0.3)
    reward = trl.RewardConfig(**settings, center_rewards_coefficient=0.01)
    losses = {
        "dpo": loss(trl.DPOTrainer(trained, sft, dpo, train_dataset=pairs, **tokenizer)),
        "reward": loss(trl.RewardTrainer(scorer, reward, train_dataset=pairs, **scorers)),
        "sft": loss(trl.SFTTrainer(sft, trl.SFTConfig(**settings), train_dataset=answers, **tokenizer)),
    }
    print(json.dumps(losses))
