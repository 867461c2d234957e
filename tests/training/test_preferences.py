"""The reward model, `tercet score` and DPO."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from pytest import approx

from tercet.training.step2_reward_model_finetuning.audit import audit
from tercet.training.step2_reward_model_finetuning.train import PAIRS_FOR_OFFSET
from tercet.utils.errors import UserError
from tests.support import ARCHITECTURES, metrics, read_rows, reworded, save_model, summary, tercet


@pytest.mark.parametrize("stage", ["reward", "dpo"])
def test_accuracy_rises_and_falls_with_flipped_labels(stage, train, assets, tmp_path):
    assert summary(train(stage, max_steps=8))["after"]["accuracy"] > 0.9
    flipped = [
        row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in read_rows(assets / "pairs.jsonl")
    ]
    (tmp_path / "flipped.json").write_text(json.dumps(flipped))
    found = summary(
        train(
            stage,
            "flipped",
            max_steps=8,
            data_path=tmp_path / "flipped.json",
            eval_data_path=reworded(assets / "pairs.jsonl", tmp_path),
        )
    )
    assert found["after"]["accuracy"] < min(0.1, found["before"]["accuracy"])


@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.slow
def test_transformers_gives_the_same_score_alone_or_padded(family, train, assets, tmp_path, capsys):
    """The end token is EOS here, and the tokenizer has no pad token."""
    flags = {
        "add_eot_token": None,
        "eot_token": None,
        "dump_samples": tmp_path / "dump.jsonl",
        "eval_fraction": 0,
    }
    folder = train("reward", model_name_or_path=save_model(tmp_path / "start", family), max_steps=1, **flags)
    capsys.readouterr()
    tercet("score", model_name_or_path=folder, data_path=assets / "pairs.jsonl")
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    ours = [line["chosen"] for line in lines[:5]]

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [{"input_ids": row["chosen"]["input_ids"]} for row in read_rows(tmp_path / "dump.jsonl")[:5]]
    assert [model(torch.tensor([row["input_ids"]])).logits.item() for row in rows] == approx(ours, abs=1e-4)
    assert model(**tokenizer.pad(rows, return_tensors="pt")).logits[:, 0].tolist() == approx(ours, abs=1e-4)
    offset = json.loads((folder / "tercet.json").read_text())["score_offset"]
    assert offset == approx(
        np.mean([[line["chosen"], line["rejected"]] for line in lines[:PAIRS_FOR_OFFSET]]), abs=1e-4
    )


def test_score_takes_a_pair_a_sample_or_nothing(assets, capsys):
    def scores(**flags):
        tercet("score", model_name_or_path=assets / "reward", **flags)
        return [line.split()[:2] for line in capsys.readouterr().out.splitlines() if not line.startswith("prompt")]

    pair = scores(prompt="Q", chosen="Store it", rejected="No, 1.")
    assert [name for name, _ in pair] == ["chosen:", "rejected:"] and float(pair[0][1]) > float(pair[1][1])
    assert float(scores(prompt="Q", answer="Store it")[0][1]) == approx(float(pair[0][1]), abs=1e-5)
    assert len(scores()) == 4
    with pytest.raises(UserError, match="no trained scoring head"):
        tercet("score", model_name_or_path=assets / "sft")


def test_the_audit():
    scores = np.array([[3, 0], [3, 0], [0, 0.1], [0.1, 0]], dtype=np.float32)
    found = audit(scores, np.array([[9, 1], [9, 1], [1, 1], [1, 2]]))
    assert (found["accuracy"], found["longer_wins_accuracy"]) == (0.75, 0.625)
    assert found["length_correlation"] > 0.99
    assert [tuple(it.values()) for it in found["calibration"]] == [
        approx((2, 0.525, 0.5), abs=1e-3),
        approx((2, 0.9526, 1), abs=1e-3),
    ]
    assert found["calibration_error"] == approx((0.025 + 0.0474) / 2, abs=1e-3)


@pytest.mark.parametrize("lora_dim", [0, 4])
def test_dpo_starts_level_with_its_reference(train, lora_dim):
    losses = metrics(train("dpo", lora_dim=lora_dim, lora_learning_rate=1e-2, label_smoothing=0.1), "loss")
    assert losses[0] == approx(math.log(2), abs=1e-5) and losses[-1] < losses[0] - 0.01
