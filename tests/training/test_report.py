"""What a person reads during and after a run."""

import io
import re

import pytest

from tests.support import metrics, read_rows, summary, tercet, write_rows


@pytest.mark.slow
def test_a_runs_report_says_what_it_was_and_compares_with_the_supplied_model(assets, tmp_path, capsys, monkeypatch):
    flags = {"model_name_or_path": assets / "base", "data_path": assets / "pairs.jsonl", "eval_fraction": 0.15}
    folder = tercet("run", output_dir=tmp_path / "out", max_steps=2, max_answer_seq_len=8, print_loss=True, **flags)
    page, log = (folder / "report.html").read_text(), capsys.readouterr()
    opening = page.partition("<dl>")[2].partition("</dl>")[0]
    assert all(str(it) in opening for it in (assets / "base", "pairs.jsonl", "→ PPO", f"tercet chat --path {folder}"))
    assert "<th>as supplied</th><th>before step 3</th><th>after step 3</th>" in page
    against = summary(folder / "evaluation")
    assert (
        against["models"][0]["path"] == str(assets / "base")
        and against["prompts"] == summary(folder / "rlhf")["rows"]["held_out"]
    )
    assert against["verdict"]["text"][0] in log.out and "Against the model that you supplied" in page
    assert re.search(r"Training 2/2  ETA \S+  reward \S+  kl \S+  answer_length \S+  entropy ", log.err)

    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    tercet("chat", path=folder, max_new_tokens=2)
    tercet(
        "rlhf",
        actor_model_name_or_path=folder / "sft",
        critic_model_name_or_path=folder / "reward",
        output_dir=folder / "rlhf",
        overwrite=True,
        max_steps=1,
        max_answer_seq_len=8,
        data_path=flags["data_path"],
    )
    tercet("report", folder)
    assert "supplied" not in (folder / "report.html").read_text()  # that comparison was of the earlier run


@pytest.mark.slow
def test_held_out_curves_name_overfitting(train, assets, tmp_path, capsys):
    data = write_rows(tmp_path / "few.jsonl", read_rows(assets / "pairs.jsonl")[:12])
    folder = train("sft", data_path=data, eval_fraction=0.3, max_steps=40, learning_rate=2e-2)
    assert [line["step"] for line in read_rows(folder / "metrics.jsonl") if "eval/loss" in line] == [8, 16, 24, 32]
    assert re.match(r"Overfitting: the held-out loss was lowest at step \d+", summary(folder)["warnings"][0])
    assert "warning: Overfitting" in capsys.readouterr().err and metrics(folder, "loss")[-1] < 1
    assert summary(train("sft", "sound", max_steps=10))["warnings"] == []


def test_runs_go_on_the_same_axes(train, tmp_path):
    runs = [train("rlhf", name, max_steps=2, kl_coef=it) for name, it in (("a/$x^{/<b>", 0.1), ("b/$x^{/<b>", 0))]
    tercet("report", *runs, output_path=(file := tmp_path / "both.html"))
    page = file.read_text()
    assert "<td>--kl_coef</td><td>0.1</td><td>0.0</td>" in page and "--seed" not in page
    assert page.count('<img alt="Reward"') == 1 and "<b>" not in page and "<th>a/$x^{/&lt;b&gt;</th>" in page


@pytest.mark.slow
def test_the_report_of_several_runs_shows_each_ones_warnings(train, tmp_path):
    runs = [train("rlhf", name, max_steps=2, kl_warning=limit) for name, limit in (("wild", 1e-9), ("calm", 1e9))]
    tercet("report", *runs, output_path=(file := tmp_path / "both.html"))
    wild, calm = re.findall(r"<section.*?</section>", file.read_text(), re.DOTALL)
    assert re.search(r'<p class="warning">Step 3: reinforcement learning. Step \d: KL is running away', wild)
    assert 'class="warning"' not in calm and summary(runs[1])["verdict"]["text"][-1] in calm
