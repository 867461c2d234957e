"""Tools, distillation, `generate`, `evaluate` and `chat`, in half precision and through graphs."""

import io

import pytest
from pytest import approx

from tercet.utils import hardware
from tests.support import function, metrics, read_rows, summary, tercet, write_rows
from tests.training import tools

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


@pytest.fixture(autouse=True)
def nothing_is_given_up(gpu, monkeypatch, capsys):
    captured, capture = [], hardware.Gpu.capture
    monkeypatch.setattr(hardware.Gpu, "capture", lambda *given: captured.append(given) or capture(*given))
    yield
    log = capsys.readouterr().err
    assert captured and "Decoding without" not in log and "plain path" not in log


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return tools.make_caller(tmp_path_factory.mktemp("caller")) | {"dtype": "auto"}


@pytest.fixture
def prompts(tmp_path):
    return write_rows(
        tmp_path / "rows.jsonl", [{"prompt": f"How can I do {'it ' * (at % 7)}{at}?"} for at in range(40)]
    )


@pytest.mark.parametrize("flags", [{}, {"algorithm": "ppo", "critic_warmup_steps": 0}, {"lora_dim": 4}], ids=str)
def test_answers_with_tools_go_on_from_the_cache(caller, tmp_path, flags):
    folder = tercet("rlhf", output_dir=tmp_path / "out", **caller | flags)
    rows = read_rows(folder / "rollouts.jsonl")
    assert max(len(row["turns"]) for row in rows) >= 3 and min(metrics(folder, "tool_calls")) > 0.3
    assert max(metrics(folder, "sampler_mismatch")) < 0.02 and min(metrics(folder, "grad_norm")) > 0


def test_distillation_nears_the_teacher(optimise, assets):
    flags = {"actor_model_name_or_path": assets / "base", "teacher_model_name_or_path": assets / "sft"}
    flags |= {"max_steps": 12, "actor_learning_rate": 5e-3, "eval_interval": 0, "per_device_generation_batch_size": 32}
    found = summary(optimise(None, dtype="auto", **flags))
    assert found["before"]["teacher_kl"] - found["after"]["teacher_kl"] > 0.1


@pytest.mark.parametrize("choice", [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9, "num_generations": 3}], ids=str)
def test_generate_answers_as_in_fp32_also_where_prompts_must_wait(assets, prompts, tmp_path, choice):
    def texts(name, **flags):
        given = {"model_name_or_path": assets / "sft", "data_path": prompts, "max_new_tokens": 10}
        tercet("generate", output_path=tmp_path / name, **given | choice | flags)
        return [line["generated_text"] for line in read_rows(tmp_path / name)]

    pairs = list(zip(texts("a.jsonl", dtype="fp32"), texts("b.jsonl", per_device_generation_batch_size=7), strict=True))
    assert sum(exact == rounded for exact, rounded in pairs) > 0.75 * len(pairs)


def test_evaluate_scores_as_in_fp32(assets, prompts, tmp_path):
    def rewards(name, **flags):
        given = {"model_name_or_path": [assets / "base", assets / "sft"], "eval_data_path": prompts}
        given |= {"reward_model_name_or_path": assets / "reward", "reward_function": function("letter")}
        tercet("evaluate", output_dir=tmp_path / name, max_answer_seq_len=10, **given | flags)
        return [model["figures"]["reward"] for model in summary(tmp_path / name)["models"]]

    assert rewards("half") == approx(rewards("full", dtype="fp32"), abs=0.1)


def test_chat_outgrows_its_first_cache(assets, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("How can I sleep?\n" + "And how can I do it well? " * 4 + "\n"))
    tercet("chat", path=assets / "sft", max_new_tokens=10)
    shown = capsys.readouterr()
    assert len(shown.out.split()) > 2 and "Decoding without" not in shown.err
