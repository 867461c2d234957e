"""What an export is like elsewhere."""

import json
import sys

import pytest
from huggingface_hub import ModelCard
from pytest import approx

from scripts.bench.peers import transformers_4
from tests.support import environment, execute, save_model, summary, tercet


def test_a_card_has_the_lineage_and_results_and_no_local_path(train, assets, tmp_path):
    folder = train("rlhf", lora_dim=2, enable_ema=True, eval_interval=0)
    tercet("export", folder / "checkpoints/step-3", output_dir=tmp_path / "export")
    card = ModelCard.load(folder / "actor/README.md")
    assert (
        "1. Supervised fine-tuning, on `pairs.jsonl`\n2. PPO with LoRA of rank 2" in card.text
        and "from `base`" in card.text
    )
    assert (
        f"| Reward | {summary(folder)['before']['reward']:.3g} | {summary(folder)['after']['reward']:.3g} |"
        in card.text
    )
    assert card.data.pipeline_tag == "text-generation" and card.data.base_model is None
    for model in (*(folder / it for it in ("actor", "actor_best", "actor_ema", "critic")), tmp_path / "export"):
        assert (model / "README.md").exists()
        for file in (it for it in model.rglob("*") if it.is_file() and it.name != "adapter_config.json"):
            assert str(assets.parent).encode() not in file.read_bytes(), file


def test_a_users_readme_stays(train, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("Mine")
    assert (train("sft") / "README.md").read_text() == "Mine"


@pytest.mark.slow
def test_transformers_4_gives_the_same_tokens_and_logits(train, tmp_path):
    start = save_model(tmp_path / "start", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0})
    twice = train("dpo", "second", model_name_or_path=train("sft", model_name_or_path=start), lora_dim=2)
    merged = tercet("export", twice / "adapter", output_dir=tmp_path / "merged")
    assert (merged / "README.md").exists()
    real = train(
        "sft", "real", model_name_or_path="HuggingFaceTB/SmolLM2-135M", max_steps=1, eval_fraction=0, keep_checkpoints=0
    )
    assert ModelCard.load(real / "README.md").data.base_model == "HuggingFaceTB/SmolLM2-135M"
    script = """
import json, sys, torch, transformers
found = []
for folder in sys.argv[1:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    talk = [{"role": "user", "content": "Is 123 + 4 = 127?"}, {"role": "assistant", "content": "Yes, it is."}]
    ids = tokenizer.apply_chat_template(talk, return_dict=True)["input_ids"]
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits
    found += [*ids, tokenizer.eos_token_id, *sorted(tokenizer.all_special_ids), *logits[0, -1, :50].tolist()]
print("found", transformers.__version__[0], json.dumps(found))
"""
    old = execute(sys.executable, "-c", script, twice, merged, real, env=environment(PYTHONPATH=str(transformers_4())))
    new = execute(sys.executable, "-c", script, twice, merged, real)
    old, new = (json.loads(log.partition(f"found {it} ")[2].splitlines()[0]) for it, log in ((4, old), (5, new)))
    assert old == approx(new, abs=1e-3)
