"""A default answer limit must not teach a model to stop reasoning."""

import json
import re
from pathlib import Path

import pytest

from tercet.training.inference.answer_file import AnswerFile
from tercet.utils.errors import StoppedError, UserError
from tests.support import CHATML, function, read_rows, save_model, stop_at, summary, tercet, train_tokenizer, write_rows

REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


@pytest.fixture
def model(tmp_path):
    """A random one, which with so many tokens hardly ever stops."""

    def save(template, positions):
        tokenizer = train_tokenizer()
        tokenizer.add_tokens([f"<word{number}>" for number in range(6000)])
        tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
        tokenizer.chat_template = template
        return save_model(tmp_path / "model", tokenizer=tokenizer, max_position_embeddings=positions)

    return save


@pytest.fixture
def flags(tmp_path):
    rows = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"Add {it} and 2.", "answer": str(it + 2)} for it in range(8)]
    )
    return {"data_path": rows, "reward_function": function("letter"), "per_device_generation_batch_size": 2}


@pytest.fixture
def rlhf(flags, tmp_path):
    def run(actor, **more):
        short = {"algorithm": "grpo", "num_generations": 2, "max_steps": 2, "eval_fraction": 0}
        return tercet("rlhf", actor_model_name_or_path=actor, **flags | short | more, output_dir=tmp_path / "out")

    return run


@pytest.mark.parametrize(
    ("template", "more", "expected"),
    [
        (CHATML, {}, 512),
        (REASONING, {}, 32768),
        (REASONING, {"chat_template_kwargs": '{"enable_thinking": false}'}, 512),
        (REASONING, {"max_answer_seq_len": 100}, 100),
        (REASONING, {"device_memory_gb": 1.3}, range(1024, 32768)),
    ],
)
def test_the_default_is_raised_for_reasoning_as_far_as_fits(model, rlhf, capsys, template, more, expected):
    rlhf(model(template, 40960), dry_run=True, **{"device_memory_gb": 80} | more)
    report = capsys.readouterr().out
    limit = int(re.search(r"(\d+) for an answer", report)[1])
    assert limit in (expected if isinstance(expected, range) else [expected])


def test_a_chat_model_whose_answers_a_default_limit_cuts_is_stopped_before_any_update(model, rlhf, tmp_path):
    actor = model(CHATML, 96)
    with pytest.raises(UserError, match=r"100% of the first answers were cut .* Set --max_answer_seq_len"):
        rlhf(actor)
    assert not (tmp_path / "out/metrics.jsonl").exists()
    assert (
        "100% of the first answers were cut at the limit of 8"
        in summary(rlhf(actor, max_answer_seq_len=8))["warnings"][0]
    )


def test_a_base_model_only_gets_a_warning(model, rlhf):
    assert "of the first answers were cut" in summary(rlhf(model(None, 96)))["warnings"][0]


@pytest.mark.slow
def test_a_stored_run_keeps_its_limit(model, rlhf, capsys):
    actor = model(REASONING, 4096)
    with stop_at(1), pytest.raises(StoppedError):
        rlhf(actor, max_answer_seq_len=16)
    assert summary(rlhf(actor))["steps"] == 2 and "16 for an answer" in capsys.readouterr().err.split("Stopped")[-1]


@pytest.mark.slow
def test_generate_raises_its_default_too_but_not_within_a_stored_file(model, flags, tmp_path, monkeypatch):
    flags |= {"model_name_or_path": model(REASONING, 700), "per_device_generation_batch_size": 1, "num_generations": 1}
    flags["data_path"] = write_rows(tmp_path / "nine.jsonl", [{"prompt": f"Add {it}."} for it in range(9)])
    output, add = tmp_path / "answers.jsonl", AnswerFile.add
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AnswerFile, "add", lambda *given: add(*given) or (_ for _ in ()).throw(KeyboardInterrupt))
        tercet("generate", **flags, output_path=output)
    record = Path(tmp_path / ".answers.jsonl.json")
    as_0_2_0_wrote_it = {name: it for name, it in json.loads(record.read_text()).items() if name != "answer_limit"}
    record.write_text(json.dumps(as_0_2_0_wrote_it))
    tercet("generate", **flags, output_path=output)
    lengths = [line["generated_tokens"] for line in read_rows(output)]
    assert max(lengths[:8]) > 600 and lengths[8] <= 512
