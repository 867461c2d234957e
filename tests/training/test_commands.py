"""`tercet run`, `report`, `chat` and `compare`."""

import gc
import io
import json
import re
import shutil
import sys

import pytest
import torch
import transformers

from tercet.training.step1_supervised_finetuning.prompts import PROMPTS
from tercet.utils.errors import StoppedError, UserError
from tercet.utils.generation.chat_model import ChatModel
from tercet.utils.models.networks import Network
from tercet.utils.options.flags import DecodingFlags
from tercet.utils.tokens.templates import turn
from tests.support import (
    environment,
    execute,
    metrics,
    read_rows,
    save_model,
    stop_at,
    summary,
    tercet,
    train_tokenizer,
    words,
    write_rows,
)

HOSTILE = "<script>alert(1)</script> [bold]{{ 7*7 }}\x1b[2J"


@pytest.fixture
def recipe(assets, tmp_path):
    rows = [row | {"prompt": f"{HOSTILE} {index}"} for index, row in enumerate(read_rows(assets / "pairs.jsonl"))]
    write_rows(tmp_path / "beside.jsonl", rows)
    settings = {
        "model_name_or_path": str(assets / "base"),
        "data_path": "beside.jsonl",
        "max_steps": 2,
        "eval_fraction": 0.1,
    }
    settings |= {
        "add_eot_token": True,
        "eot_token": "<|end|>",
        "rlhf": {"max_prompt_seq_len": 64, "max_answer_seq_len": 8},
    }
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    return tmp_path / "recipe.yaml"


def test_run_goes_through_every_stage_and_skips_finished_ones(recipe, tmp_path, capsys):
    folder = tercet("run", recipe, output_dir=tmp_path / "out", **{"reward.max_steps": 1})
    output = capsys.readouterr().out
    assert [summary(folder / stage)["steps"] for stage in ("sft", "reward", "rlhf")] == [2, 1, 2]
    assert "before step 3" in output and "[bold]" in output and "\x1b" not in output
    assert "Verdict" in output and output.splitlines()[-1] == f"Report: {folder}/report.html"

    page = (folder / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)&lt;/script&gt; [bold]{{ 7*7 }}" in page
    assert all(source.startswith("data:") for source in re.findall(r'(?:src|href)="([^"]*)"', page))
    assert page.index("Verdict") < page.index("Reward against KL") < page.index("Settings")

    written = (folder / "sft/model.safetensors").stat().st_mtime_ns
    shutil.rmtree(folder / "rlhf")
    tercet("run", recipe, output_dir=folder, **{"reward.max_steps": 1})
    assert (folder / "sft/model.safetensors").stat().st_mtime_ns == written and summary(folder / "rlhf")


@pytest.mark.slow
def test_run_with_overwrite_resumes_when_it_is_repeated_after_a_stop(recipe, tmp_path):
    def run(**flags):
        tercet("run", recipe, output_dir=tmp_path / "out", overwrite=True, **flags)
        return [(tmp_path / "out" / stage / "summary.json").stat().st_mtime_ns for stage in ("sft", "reward", "rlhf")]

    first = run()
    with stop_at(1, stage="reward"), pytest.raises(StoppedError):
        run()
    retrained = (tmp_path / "out/sft/summary.json").stat().st_mtime_ns
    assert retrained > first[0] and not (tmp_path / "out/rlhf/summary.json").exists()
    second = run()
    assert second[0] == retrained
    extended = run(resume_from=tmp_path / "out/rlhf/checkpoints/step-2", **{"rlhf.max_steps": 3})
    assert extended[:2] == second[:2] and metrics(tmp_path / "out/rlhf", "step") == [1, 2, 3]
    with pytest.raises(UserError, match="holds the starting model"):
        run(model_name_or_path=tmp_path / "out/rlhf/actor")
    assert (tmp_path / "out/sft/summary.json").stat().st_mtime_ns == retrained


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_answer_seq_len": 100}, "only 128 positions"),
        ({"rlhf.data_path": "gone.jsonl"}, "does not exist"),
        ({"reward.eot_token": "<|x|>"}, "differs between sft and reward"),
        ({"critic_lora_dim": 2, "critic_lora_module_name": "nothing"}, "matches no linear layer"),
        ({"kl_coeff": 1}, "Unknown flag"),
        ({"sft.kl_coef": 1}, "Unknown flag"),
    ],
)
def test_run_checks_every_stage_before_the_first(recipe, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        tercet("run", recipe, output_dir=tmp_path / "out", **flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_run_takes_a_reward_model_with_another_tokenizer(recipe, tmp_path):
    other = save_model(tmp_path / "other", tokenizer=train_tokenizer(350))
    folder = tercet("run", recipe, output_dir=tmp_path / "out", **{"reward.model_name_or_path": other})
    sizes = [transformers.AutoConfig.from_pretrained(folder / it).vocab_size for it in ("reward", "rlhf/critic")]
    assert sizes == [352, 402]  # each with an end token and a pad token


def test_a_dry_run_loads_no_weights_and_writes_nothing(recipe, assets, tmp_path, capsys):
    shutil.copytree(assets / "base", tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(b"broken")
    flags = {"model_name_or_path": tmp_path / "model", "output_dir": tmp_path / "out"}
    tercet("run", recipe, dry_run=True, dump_samples=tmp_path / "rows.jsonl", **flags)
    output = capsys.readouterr().out
    assert all(
        output.count(part) == 3 for part in ("Token contract", "rows read", "p99", "Columns", "Estimated memory")
    )
    assert "<|end|>⟧" in output and not (tmp_path / "out").exists()
    assert set(read_rows(tmp_path / "rows_reward.jsonl")[0]) == {"chosen", "rejected"}
    with pytest.raises(UserError, match="Cannot load the weights"):
        tercet("run", recipe, **flags)


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
@pytest.mark.slow
def test_a_finished_stage_frees_its_models(train, zero_stage):
    def networks():
        gc.collect()
        return sum(type(it).__name__ == "Policy" and isinstance(it, Network) for it in gc.get_objects())

    before = networks()
    train("dpo", zero_stage=zero_stage, max_steps=1)
    assert networks() <= before


def test_report_on_one_stage_and_on_nothing(assets, tmp_path):
    shutil.copytree(assets / "reward", tmp_path / "reward")
    tercet("report", tmp_path / "reward")
    assert "The longer answer wins" in (tmp_path / "reward/report.html").read_text()
    (tmp_path / "reward/summary.json").unlink()
    tercet("report", tmp_path)
    assert "unfinished" in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="holds no run"):
        tercet("report", tmp_path / "nothing")


def test_chat_remembers_until_it_is_cleared(assets, monkeypatch, capsys):
    heard, answers = [], ChatModel.answers
    monkeypatch.setattr(ChatModel, "answers", lambda self, asked: heard.append(len(asked[0])) or answers(self, asked))
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nMore\n\nclear\nHello\nquit\nUnheard\n"))
    tercet("chat", path=assets / "sft", max_new_tokens=8)
    lines = capsys.readouterr().out.splitlines()
    assert heard == [1, 3, 1] and lines[0] == lines[2] and "<|end|>" not in lines[0]


@pytest.mark.parametrize("language", PROMPTS)
def test_compare_has_prompts_in_each_language(assets, capsys, language):
    tercet(
        "compare",
        model_name_or_path_baseline=assets / "base",
        model_name_or_path_finetune=assets / "sft",
        language=language,
        max_new_tokens=2,
    )
    output = capsys.readouterr().out
    assert all(prompt in output for prompt in PROMPTS[language])


def test_decoding_flags_are_honoured(assets):
    def answers(**flags):
        model = ChatModel(str(assets / "base"), DecodingFlags(max_new_tokens=10, dtype="fp32", **flags))
        return [message["content"] for message in model.answers([[turn("user", "Hi")]])[0]]

    tokenizer, model = (
        it.from_pretrained(assets / "base") for it in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    prompt = torch.tensor([tokenizer("Human: Hi\n\nAssistant:")["input_ids"]])
    beams = model.generate(prompt, max_new_tokens=10, num_beams=4, num_return_sequences=2)[:, prompt.shape[1] :]
    greedy = answers()
    assert answers(num_beams=4, num_return_sequences=2) == tokenizer.batch_decode(beams, skip_special_tokens=True)
    assert answers(top_k=1) == answers(penalty_alpha=1e-9) == greedy != answers(penalty_alpha=0.9)
    assert len(set(answers(top_k=50, num_return_sequences=3))) == 3
    groups = {"num_beams": 2, "num_beam_groups": 2, "num_return_sequences": 2}
    assert answers(**groups, diversity_penalty=0) == greedy * 2
    assert answers(**groups)[0] == greedy[0] != answers(**groups)[1]


@pytest.mark.slow
def test_a_locale_that_lacks_a_character_gets_its_code(assets):
    flags = {"model_name_or_path": assets / "base", "data_path": assets / "pairs.jsonl", "dry_run": True}
    command = words("-m", "tercet.training.cli", "sft", **flags)
    assert r"Assistant:\u27e6" in execute(sys.executable, *command, env=environment(PYTHONIOENCODING="latin-1"))
