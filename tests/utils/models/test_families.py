"""One family of each kind. tests/families.py sweeps them all."""

import json

import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file

from tercet.utils.engine.role import Role
from tercet.utils.errors import UserError
from tercet.utils.generation.decoder import Size
from tercet.utils.generation.sampler import Sampler
from tercet.utils.models.networks import Policy
from tercet.utils.models.spec import inspect_model
from tercet.utils.options.flags import ModelOptions
from tests import families
from tests.cuda import checks
from tests.families import KINDS, save, save_kind, small_config
from tests.support import metrics, read_rows, summary, tercet, write_rows


@pytest.mark.parametrize("kind", KINDS)
def test_packed_rows_and_sampled_tokens_are_transformers_own(kind, tmp_path):
    assert families.examine(save_kind(kind, tmp_path)) is None


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "rope" not in kind])
@pytest.mark.slow
def test_on_the_cuda_branch(kind, tmp_path):
    folder = save_kind(kind, tmp_path, **{} if kind == "multimodal" else {"initializer_range": 0.04})
    checks.flash_matches_the_plain_path_in_fp32(folder)
    checks.graphs_decode_as_eager_steps_do(
        checks.load(folder), Sampler(checks.RULE, Size(8, 200, grouped=True)), checks.REQUESTS[::2]
    )


@pytest.mark.parametrize(
    ("family", "reason"), [("rwkv", "its attention cannot be replaced"), ("deepseek_v32", "indexed_attention layers")]
)
def test_a_model_that_padding_would_change_is_not_padded(family, reason, tmp_path):
    assert reason in families.examine(save(small_config(family), tmp_path))


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(UserError, match="cannot be trained as a causal model"):
        families.examine(save(small_config("bert-generation"), tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("lora_dim", [0, 4])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "dynamic rope"])
def test_all_three_stages(kind, lora_dim, assets, tmp_path):
    flags = {"model_name_or_path": save_kind(kind, tmp_path / "start"), "data_path": assets / "pairs.jsonl"}
    sizes = {"max_steps": 2, "max_answer_seq_len": 12, "per_device_generation_batch_size": 4, "max_eval_rows": 2}
    folder = tercet(
        "run", **flags, **sizes, lora_dim=lora_dim, add_eot_token=True, eot_token="<|end|>", output_dir=tmp_path
    )
    assert set(summary(folder / "rlhf")["paths"].values()) == {"fast"}
    assert max(metrics(folder / "rlhf", "sampler_mismatch")) < 1e-3 < min(metrics(folder / "rlhf", "grad_norm"))


@pytest.mark.parametrize("lora_dim", [0, 4])
def test_a_multimodal_model_trains_its_text_part_and_is_saved_whole(train, tmp_path, lora_dim):
    start = save_kind("multimodal", tmp_path / "start")
    (start / "preprocessor_config.json").write_text("{}")
    folder = train("sft", model_name_or_path=start, lora_dim=lora_dim, weight_decay=0.1)
    before, after = (load_file(it / "model.safetensors") for it in (start, folder))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert before.keys() == after.keys() and changed and all("language_model" in name for name in changed)
    assert (folder / "preprocessor_config.json").exists() and any("vision" in name for name in after)


@pytest.mark.parametrize("lora_dim", [0, 4])
def test_tercets_own_head_loads_as_the_docs_say(train, tmp_path, capsys, lora_dim):
    start = save_kind("convolution", tmp_path / "start")
    folder = train("reward", model_name_or_path=start, lora_dim=lora_dim)
    capsys.readouterr()
    tercet("score", model_name_or_path=folder, prompt="Hi", answer="Hello")
    body, tokenizer = transformers.AutoModel.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    talk = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    states = body(**tokenizer.apply_chat_template(talk, return_tensors="pt")).last_hidden_state
    score = states[0, -1] @ load_file(folder / "score.safetensors")["weight"][0]
    assert float(capsys.readouterr().out.split("answer: ")[1].split()[0]) == approx(score.item(), abs=1e-5)


@pytest.mark.parametrize("kind", ["sinks and experts", "chunks", "unequal heads"])
@pytest.mark.slow
def test_lora_adapts_the_experts_and_exports_what_it_measured(train, tmp_path, kind):
    from peft import PeftModel

    start = save_kind(kind, tmp_path / "start")
    flags = {"lora_dim": 3, "lora_module_name": "experts", "lora_learning_rate": 3e-2, "add_eot_token": None}
    folder = train("sft", model_name_or_path=start, **flags)
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(it) for it in (start, folder))
    stacks = [(old, new) for old, new in zip(before.parameters(), after.parameters(), strict=True) if old.ndim == 3]
    assert stacks and not any(torch.equal(*pair) for pair in stacks)
    again = train("sft", "again", model_name_or_path=folder, max_steps=1, add_eot_token=None, eot_token=None)
    assert summary(again)["before"]["loss"] == approx(summary(folder)["after"]["loss"], abs=1e-4)
    ids = torch.arange(3, 30)[None]
    torch.testing.assert_close(
        PeftModel.from_pretrained(before, folder / "adapter")(ids).logits, after(ids).logits, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("most_tokens", [40, 4000])
def test_the_balancing_loss_is_transformers_own_however_the_batch_is_split(train, tmp_path, most_tokens):
    start = save(small_config("mixtral", output_router_logits=True, router_aux_loss_coef=5.0), tmp_path / "start")
    rows = [{"prompt": f"Say {'more ' * at}", "completion": "So."} for at in range(6)]
    flags = {"data_path": write_rows(tmp_path / "rows.jsonl", rows), "dump_samples": tmp_path / "dump.jsonl"}
    flags |= {"eval_fraction": 0, "max_steps": 1, "add_eot_token": None, "max_tokens_per_batch": most_tokens}
    folder, samples = train("sft", model_name_or_path=start, **flags), read_rows(tmp_path / "dump.jsonl")
    ids, trained, real = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(part(it)) for it in samples], True)
        for part in (lambda it: it["input_ids"], lambda it: it["loss_mask"], lambda it: [1] * len(it["input_ids"]))
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(start)
    output = model(ids, attention_mask=real, labels=ids.masked_fill(trained == 0, -100))
    output.loss.backward()
    assert metrics(folder, "balancing_loss") == approx([output.aux_loss.item()], rel=1e-5)
    assert metrics(folder, "grad_norm") == approx(
        [torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()], rel=1e-4
    )


def test_only_active_experts_count_as_arithmetic(tmp_path):
    def body(experts):
        spec = inspect_model(str(save(small_config("mixtral", num_local_experts=experts), tmp_path / str(experts))))
        return Role(spec, Policy, "language", None, ModelOptions(), torch.float32).anatomy.body

    assert body(8) - body(4) == families.LAYERS * 4 * 32  # the routers' new rows


@pytest.mark.parametrize("method", ["fp8", "mxfp4", "bitsandbytes", "gptq"])
def test_a_quantised_checkpoint_is_refused_with_the_way_out(train, tmp_path, method):
    config = save(small_config("llama"), tmp_path / "start") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": method}}))
    with pytest.raises(UserError, match=rf"already quantised \({method}\).*--load_in_4bit"):
        train("sft", model_name_or_path=config.parent, dry_run=True)
