import json

import pytest
import torch
import transformers

from tercet.utils import load_hf_tokenizer
from tercet.utils.errors import UserError
from tercet.utils.models.loading import load_model
from tercet.utils.models.spec import inspect_model
from tercet.utils.options.flags import Flags
from tercet.utils.tokens.contract import settle_contract
from tests.support import CHATML, EOS, read_rows, real_data, save_model, summary, tercet, train_tokenizer, write_rows


def card(folder):
    return json.loads((folder / "tercet.json").read_text())["contract"]


@pytest.mark.parametrize("tokens", [EOS, [EOS, "<|other|>"]])
def test_opts_marker_is_pieces_until_it_is_registered(opt, tokens):
    assert len(load_hf_tokenizer(opt)(f"Hi.{EOS}")["input_ids"]) > 5
    tokenizer = load_hf_tokenizer(opt, add_special_tokens=tokens)
    assert tokenizer(f"Hi.{EOS}")["input_ids"] == [2, 30086, 4, 50260]
    assert {"</s>", "<pad>", EOS} <= set(tokenizer.all_special_tokens)


def test_the_token_is_carried_through_every_stage(tmp_path, capsys):
    start, end = save_model(tmp_path / "start", "opt", vocab_size=416), "<|end|>"
    rows = [{"prompt": f"Say {word}.", "chosen": "Hi.", "rejected": "Go away."} for word in "abcdefgh"]
    flags = {"data_path": write_rows(tmp_path / "rows.jsonl", rows), "eval_fraction": 0, "output_dir": tmp_path}
    own = {"sft.num_train_epochs": 80, "sft.learning_rate": 2e-2, "max_answer_seq_len": 8, "temperature": 0.3}
    tercet("run", model_name_or_path=start, add_eot_token=True, eot_token=end, **flags, **own)

    for folder in ("sft", "reward", "rlhf/actor", "rlhf/critic"):
        assert card(tmp_path / folder)["end_id"] == 400
        assert transformers.AutoTokenizer.from_pretrained(tmp_path / folder)(end)["input_ids"] == [400]
        assert transformers.AutoConfig.from_pretrained(tmp_path / folder).vocab_size == 416  # not shrunk
    actor = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "rlhf/actor")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "rlhf/actor")
    answer = tokenizer(f" Hi.{end}")["input_ids"]
    assert all(row["answer_ids"] == answer for row in read_rows(tmp_path / "rlhf/rollouts.jsonl"))
    asked = [{"role": "user", "content": "Say a."}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    assert tokenizer.decode(actor.generate(**prompt, max_new_tokens=9)[0]) == f"Human: Say a.\n\nAssistant: Hi.{end}"

    capsys.readouterr()
    models = {"model_name_or_path_baseline": start, "model_name_or_path_finetune": tmp_path / "sft"}
    tercet("compare", **models, add_eot_token=True, prompts="Say a.", max_new_tokens=9)
    assert "│ Hi.  " in capsys.readouterr().out
    tercet("score", model_name_or_path=tmp_path / "reward", add_eot_token=True, prompt="Say a.", answer="Hi.")
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward")
    expected = scorer(torch.tensor([[*prompt["input_ids"][0], *answer]])).logits.item()
    assert float(capsys.readouterr().out.split("answer: ")[1].split()[0]) == pytest.approx(expected, abs=2e-6)


def test_without_the_flag_the_end_token_is_eos(opt, dump, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "Hi."}])
    assert dump(data, model=opt, add_eot_token=True)[0]["input_ids"][-3:] == [12289, 4, 50260]
    assert dump(data, model=opt)[0]["input_ids"][-3:] == [12289, 4, 2]
    assert dump(data, model=opt, eot_token="<|x|>")[0]["input_ids"][-3:] == [12289, 4, 2]


@pytest.mark.parametrize(("rows", "expected"), [(400, 401), (416, 416)])
def test_embeddings_grow_only_when_an_id_needs_it(train, tmp_path, rows, expected):
    start = save_model(tmp_path / "start", vocab_size=rows)
    model = transformers.AutoModelForCausalLM.from_pretrained(train("sft", model_name_or_path=start, learning_rate=0))
    original = transformers.AutoModelForCausalLM.from_pretrained(start)
    assert model.lm_head.weight.shape[0] == model.model.embed_tokens.weight.shape[0] == expected
    assert torch.equal(model.lm_head.weight[:400], original.lm_head.weight[:400])
    assert torch.equal(model.lm_head.weight[400], original.lm_head.weight[0])


def chatml_model(folder, untrained):
    """Its template ends turns with <|im_end|>, on which it does not stop."""
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = "{{ eos_token }}" + CHATML
    model = transformers.AutoModelForCausalLM.from_pretrained(save_model(folder, tokenizer=tokenizer))
    if untrained:
        model.lm_head.weight.data[401] = model.lm_head.weight[400] + 1e-4
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("lora_dim", [0, 2])
@pytest.mark.parametrize("untrained", [True, False])
def test_an_end_token_that_the_model_never_learnt_starts_as_eos(train, tmp_path, untrained, lora_dim):
    start = chatml_model(tmp_path / "start", untrained)
    still = {
        "learning_rate": 0,
        "lora_learning_rate": 0,
        "lora_dim": lora_dim,
        "add_eot_token": None,
        "eot_token": None,
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(
        train("sft", model_name_or_path=tmp_path / "start", **still)
    )
    for layer in ("lm_head", "model.embed_tokens"):
        assert torch.equal(
            model.get_submodule(layer).weight[401], start.get_submodule(layer).weight[0 if untrained else 401]
        )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "copied"), [("SmolLM2-135M", True), ("SmolLM2-135M-Instruct", False)])
def test_real_weights_tell_whether_the_end_token_was_learnt(name, copied):
    contract = settle_contract("HuggingFaceTB/SmolLM2-135M", Flags(chat_template=CHATML))
    rows = load_model(inspect_model(f"HuggingFaceTB/{name}"), "language", torch.bfloat16, contract).lm_head.weight
    assert torch.equal(rows[contract.end_id], rows[0]) == copied


def test_an_export_names_the_end_token_wherever_tools_look_for_it(train, tmp_path):
    chatml_model(tmp_path / "start", untrained=False)
    folder = train("sft", model_name_or_path=tmp_path / "start", add_eot_token=None, eot_token=None)
    tokenizer, before = (transformers.AutoTokenizer.from_pretrained(it) for it in (folder, tmp_path / "start"))
    assert tokenizer.eos_token_id == transformers.AutoConfig.from_pretrained(folder).eos_token_id == 401
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == [401, 0]
    talk = [{"role": "user", "content": "Hi"}]
    assert (
        tokenizer.apply_chat_template(talk) == before.apply_chat_template(talk) and EOS in tokenizer.all_special_tokens
    )
    assert card(train("reward", "later", model_name_or_path=folder, add_eot_token=None, eot_token=None)) == card(folder)


def test_a_later_stage_inherits_the_contract_and_refuses_another(train, assets):
    inherited = train("reward", model_name_or_path=assets / "sft", add_eot_token=None, eot_token=None)
    assert card(inherited) == card(assets / "sft")
    assert settle_contract(str(assets / "sft"), Flags(add_eot_token=True)).end_token == "<|end|>"
    with pytest.raises(UserError, match=r"--eot_token asks for <\|x\|>.*<\|end\|>"):
        train("rlhf", add_eot_token=True, eot_token="<|x|>")
    with pytest.raises(UserError, match="another chat template"):
        train("rlhf", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}")
    assert summary(inherited)["fast_path"]


def test_a_template_keeps_its_own_end_token():
    contract = settle_contract(str(real_data("tokenizers/phi3")), Flags(add_eot_token=True, eot_token="<|x|>"))
    assert (contract.end_token, contract.stop_ids) == ("<|end|>", (32007, 32000))
    assert "kept instead of <|x|>" in str(contract)


@pytest.mark.parametrize("token", ["", " ", "a"])
def test_ordinary_text_cannot_be_the_end_token(base, token):
    with pytest.raises(UserError, match="ordinary text"):
        settle_contract(str(base), Flags(add_eot_token=True, eot_token=token))


def test_a_critic_with_permuted_ids_is_refused(train, tmp_path):
    tokenizer = train_tokenizer()
    folder = save_model(tmp_path / "critic", tokenizer=tokenizer)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(UserError, match="another tokenizer"):
        train("rlhf", critic_model_name_or_path=folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "end_id", "rows"),
    [
        ("distilbert/distilgpt2", 50257, 50258),
        ("EleutherAI/pythia-70m", 50277, 50304),
        ("HuggingFaceTB/SmolLM2-135M", 49152, 49153),
    ],
)
def test_a_custom_token_on_pretrained_models(train, model, end_id, rows):
    before = set(load_hf_tokenizer(model).all_special_tokens)
    brief = {"max_steps": 1, "per_device_train_batch_size": 2, "max_eval_rows": 2, "keep_checkpoints": 0}
    folder = train("sft", model_name_or_path=model, learning_rate=1e-5, **brief)
    assert card(folder)["end_id"] == end_id
    assert summary(folder)["fast_path"]
    assert transformers.AutoModelForCausalLM.from_pretrained(folder).get_output_embeddings().weight.shape[0] == rows
    assert set(load_hf_tokenizer(folder).all_special_tokens) == before | {"<|end|>"}
