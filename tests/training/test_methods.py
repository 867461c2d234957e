"""The presets of step 3 and their parts, distillation, and accuracy on checkable tasks."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest
import transformers
from pytest import approx

from scripts.bench.peers import TRL_CURRENT, trl_folder
from tercet import rewards
from tercet.training.stages import parse
from tercet.training.step3_rlhf_finetuning import train as step3
from tercet.training.step3_rlhf_finetuning.flags import RLHFFlags
from tercet.training.step3_rlhf_finetuning.update import Updates
from tercet.utils import log
from tercet.utils.errors import UserError
from tercet.utils.generation.actor import Actor
from tercet.utils.generation.draw import Answer, Rule
from tercet.utils.stats import wilson_interval
from tests.support import (
    CHATML,
    function,
    metrics,
    read_rows,
    real_data,
    save_model,
    summary,
    tercet,
    train_tokenizer,
    words,
    write_rows,
)


@pytest.fixture
def updates(monkeypatch):
    """The experience and targets of each iteration."""
    seen, update = [], Updates.__call__
    monkeypatch.setattr(Updates, "__call__", lambda self, *it: seen.append(it[:2]) or update(self, *it))
    return seen


def parsed(**flags):
    return parse(RLHFFlags, words(actor_model_name_or_path="a", data_path="d", reward_function="f:g", **flags), "")


def test_a_preset_sets_defaults_and_a_flag_wins():
    dapo = parsed(algorithm="dapo")
    assert (dapo.ratio_bounds, dapo.kl_coef, dapo.answers_per_prompt) == ((0.8, 1.28), 0, 8)
    assert dapo.dynamic_sampling and dapo.mask_truncated_completions
    own = parsed(algorithm="dapo", dynamic_sampling="false", kl_coef=0.1)
    assert not own.dynamic_sampling and own.kl_coef == 0.1
    assert parsed(algorithm="cispo").ratio_bounds[1] == 5 and parsed().ratio_bounds == (0.8, 1.2)
    assert parsed(teacher_model_name_or_path="t").algorithm == "distill"
    for message, flags in {
        "needs --teacher": {"algorithm": "distill"},
        "2 or more": {"dynamic_sampling": True},
    }.items():
        with pytest.raises(UserError, match=message):
            parsed(**flags)


def test_dynamic_sampling_trains_on_mixed_groups_and_logs_the_first_round(optimise, updates):
    flags = {"algorithm": "dapo", "num_generations": 2, "max_steps": 2, "eval_fraction": 0}
    folder = optimise("even", max_sampling_rounds=9, **flags)
    for experience, _ in updates:
        marks = np.reshape([len(it.ids) % 2 for it in experience.rollout.own], (-1, 2))
        assert marks.sum(1).tolist() == [1] * 8
    assert min(metrics(folder, "tied_groups")) > 0 and min(metrics(folder, "sampled_groups")) > 8
    never = optimise("constant", "never", **flags)
    assert metrics(never, "sampled_groups") == [32, 32] and metrics(never, "grad_norm") == [0, 0]


def test_cut_answers_can_be_left_out(optimise, updates):
    optimise("letter", algorithm="grpo", mask_truncated_completions=True, max_answer_seq_len=6, eval_fraction=0)
    for experience, targets in updates:
        assert 0 < len(targets.scored) < 32
        assert targets.scored == [at for at, it in enumerate(experience.rollout.own) if it.stopped]


def test_a_run_that_masks_most_answers_says_so(optimise):
    folder = optimise("letter", algorithm="dapo", max_answer_seq_len=1, max_steps=1, eval_fraction=0)
    assert "left out of the loss" in " ".join(summary(folder)["warnings"])


def test_the_critic_learns_plain_returns_unless_lambda_is_given(optimise, updates):
    flags = {"kl_coef": 0, "max_steps": 1, "eval_fraction": 0}
    optimise("letter", **flags), optimise("letter", "given", lam=0.95, **flags)
    (_, default), (_, given) = updates
    assert max(np.ptp(it) for it in default.returns) < 1e-5 < max(np.ptp(it) for it in given.returns)
    assert np.concatenate(default.advantages) == approx(np.concatenate(given.advantages))  # of up to 20 tokens


@pytest.mark.slow
def test_a_token_is_weighed_by_the_trainers_probability_over_the_samplers(optimise, monkeypatch):
    def norm(name, **flags):
        return metrics(
            optimise("letter", name, algorithm="dr_grpo", max_steps=1, eval_fraction=0, **flags), "grad_norm"
        )[0]

    plain, draw = norm("plain"), Rule.draw
    monkeypatch.setattr(Rule, "draw", lambda *it: ((drawn := draw(*it))[0], drawn[1] - np.log(3)))
    assert [norm(str(cap), importance_cap=cap) / plain for cap in (0, 2, 5)] == approx([1, 2, 3], rel=1e-4)


def test_default_rates_follow_the_width():
    flags = parsed()
    assert [flags.for_width(it, "actor_").actor_learning_rate for it in (32, 576, 2048, 8192)] == [
        1.2e-5,
        1.1e-5,
        3e-6,
        3e-6,
    ]
    assert parsed(actor_learning_rate=0).for_width(32, "actor_").actor_learning_rate == 0


@pytest.mark.slow
def test_a_checkable_task_gets_greedy_accuracy_and_pass_at_k(optimise):
    both = {"reward_function": ["tercet.rewards:think_format", function("even")], "algorithm": "grpo"}
    folder = optimise(None, eval_fraction=0.4, eval_num_generations=3, max_steps=1, **both)
    found, outcomes = summary(folder), [pair["after"] for pair in read_rows(folder / "comparison.jsonl")]
    after, verdict = found["after"], found["verdict"]
    assert after["answers"] == 3 * len(outcomes) and after["avg_at_k"] == approx(after["reward"])
    assert (
        after["pass_at_k"] == approx(np.mean([it["avg_at_k"] > 0 for it in outcomes]))
        and after["pass_at_k"] > after["avg_at_k"]
    )
    assert verdict["pass_at_k"]["after"]["interval"] == wilson_interval(after["pass_at_k"], len(outcomes))
    assert [line.split(" went")[0] for line in verdict["text"][1:4]] == ["Greedy accuracy", "avg@3", "pass@3"]

    greedy = optimise("even", "greedy", algorithm="grpo", eval_fraction=0.4, eval_temperature=0, max_steps=1)
    assert summary(greedy)["after"]["reward"] == after["greedy_accuracy"] and "avg_at_k" not in summary(greedy)["after"]
    answers = [pair["after"]["answer"] for pair in read_rows(greedy / "comparison.jsonl")]
    assert answers == [it["greedy_answer"] for it in outcomes]
    assert "greedy_accuracy" not in summary(optimise("letter", "graded", max_steps=1))["after"]


def test_the_log_of_rollouts_has_whole_groups_with_their_columns(optimise):
    rows = read_rows(optimise("letter", algorithm="gspo", max_steps=1, eval_fraction=0) / "rollouts.jsonl")
    assert [row["group"] for row in rows] == [group for group in range(4) for _ in range(8)]
    assert all(
        row["columns"]["prompt"] == row["prompt"] and row["turns"][0]["content"] == row["answer"] for row in rows
    )


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.slow
def test_a_stop_string_ends_an_answer(optimise, tmp_path, plain):
    actor = save_model(tmp_path / "actor", "bloom" if plain else "llama")
    flags = {"actor_model_name_or_path": actor, "max_steps": 1, "eval_fraction": 0, "algorithm": "gspo"}
    free = read_rows(optimise("letter", "free", **flags) / "rollouts.jsonl")
    tokenizer = transformers.AutoTokenizer.from_pretrained(actor)
    spanning = next(
        text for row in free if (text := tokenizer.decode(row["answer_ids"][3:6])).isascii() and text.isprintable()
    )
    stops = [spanning, "e"]
    for whole, cut in zip(
        free, read_rows(optimise("letter", stop_strings=stops, **flags) / "rollouts.jsonl"), strict=True
    ):
        ids = whole["answer_ids"]
        ends = [count for count in range(len(ids) + 1) if any(it in tokenizer.decode(ids[:count]) for it in stops)]
        assert cut["answer_ids"] == ids[: min(ends, default=None)] and cut["stopped"] == bool(ends or whole["stopped"])


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_distillation_follows_the_sign(optimise, assets, monkeypatch, sign):
    def signed(experience, *rest, estimate=step3.estimate):
        return estimate(replace(experience, teacher=[sign * gaps for gaps in experience.teacher]), *rest)

    monkeypatch.setattr(step3, "estimate", signed)
    flags = {"actor_model_name_or_path": assets / "base", "teacher_model_name_or_path": assets / "sft"}
    flags |= {"max_steps": 12, "actor_learning_rate": 5e-3, "eval_interval": 0, "per_device_generation_batch_size": 32}
    found = summary(optimise(None, **flags))
    assert sign * (found["before"]["teacher_kl"] - found["after"]["teacher_kl"]) > 0.1
    assert "KL to the teacher" in " ".join(found["verdict"]["text"])


@pytest.mark.slow
def test_a_long_evaluation_shows_its_progress(optimise, monkeypatch, capsys):
    monkeypatch.setattr(log, "SECONDS_BETWEEN_LINES", 0)
    answers = 4 * summary(optimise("letter", max_steps=1))["rows"]["held_out"]
    assert f"Answering held-out prompts {answers}/{answers}" in capsys.readouterr().err


def test_a_teacher_adds_to_the_rewards_advantage(optimise, assets, updates):
    flags = {"actor_model_name_or_path": assets / "base", "algorithm": "dr_grpo", "max_steps": 1, "eval_fraction": 0}
    optimise("letter", teacher_model_name_or_path=assets / "sft", distill_coef=0.5, **flags)
    ((experience, targets),) = updates
    rest = [own - 0.5 * gaps for own, gaps in zip(targets.advantages, experience.teacher, strict=True)]
    assert max(map(np.ptp, rest)) < 1e-5 < np.ptp([it[0] for it in rest]) and np.ptp(experience.teacher[0]) > 0.1


def test_a_student_takes_the_teachers_template_and_end_token(optimise, tmp_path):
    tokenizer = train_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    student = save_model(tmp_path / "student", tokenizer=tokenizer)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", CHATML.replace("<|im_end|>", "{{ eos_token }}")
    teacher = save_model(tmp_path / "teacher", tokenizer=tokenizer, seed=1)
    folder = optimise(None, actor_model_name_or_path=student, teacher_model_name_or_path=teacher, max_steps=1)
    tercet("export", folder / "checkpoints/step-1", output_dir=tmp_path / "export")
    talk = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    for model in (folder / "actor", tmp_path / "export"):
        saved = transformers.AutoTokenizer.from_pretrained(model)
        assert saved.eos_token == "<|im_end|>" and saved.apply_chat_template(talk) == tokenizer.apply_chat_template(
            talk
        )

    other = save_model(tmp_path / "other", tokenizer=train_tokenizer(380))
    with pytest.raises(UserError, match="another vocabulary"):
        optimise(None, "refused", actor_model_name_or_path=student, teacher_model_name_or_path=other)


@pytest.mark.parametrize(
    ("answer", "solution", "expected"),
    [
        ("So she has 1,200 eggs.", "2 * 600 = <<2*600=1200>>1200\n#### 1,200", 1),
        ("3 + 4 = 7, so #### 8", "#### 7", 0),
        (r"It is $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        (r"\boxed{x^2 + 2x + 1}", "(x+1)^2", 1),
        ("<think>It is 4.</think> It is 5.", "4", 0),
        ("<think>It is 4", "4", 0),
        ("It is 12.", r"Add them, which gives $\boxed{12}$.", 1),
        ("It is 12.", None, None),
        ("It is 0.", 0, 1),
        ("It is 0.00002.", 2e-5, 1),
        ("It is 0.00003.", 2e-5, 0),
        ("It is 1203.", "1.203e3", 1),
        ("It is 1203.", "1\xa0203", 1),
        ("It is 1203.", "１２０３", 1),
        ("It is 18.", "€18", 1),
        (r"\boxed{2e - 1}", "2e-1", 1),
        ("It is $\\boxed{18}$\n#### Check\nYes.", 18, 1),
    ],
)
def test_the_maths_check(answer, solution, expected):
    assert rewards.math_answer([[{"content": answer}]], [solution]) == [expected]


@pytest.mark.parametrize("opening", ["", "<think>\n"])
@pytest.mark.slow
def test_reasoning_that_the_template_opened_is_no_answer_until_it_is_closed(base, tmp_path, monkeypatch, opening):
    template = CHATML + "{% if add_generation_prompt %}" + opening + "{% endif %}"
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(base), ["So 4.", "So 5.</think> It is 4."]
    ids = [np.array(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    answers = [Answer(it, np.zeros(len(it), np.float32), stopped=False) for it in ids]
    monkeypatch.setattr(Actor, "_sample", lambda *_: answers)
    data = write_rows(tmp_path / "sums.jsonl", [{"question": "2 + 2? Use <think>", "answer": 4}])
    flags = {"chat_template": template, "num_generations": 2, "reward_function": "tercet.rewards:math_answer"}
    tercet("generate", model_name_or_path=base, data_path=data, output_path=tmp_path / "out.jsonl", **flags)
    assert [line["generated_reward"] for line in read_rows(tmp_path / "out.jsonl")] == [not opening, 1]


def test_the_format_check():
    texts = [
        "<think>a</think> b",
        "a\n</think>\nb",
        "<think>a</think>\n",
        "b",
        "<think>a</think>b</think>c",
        "<think></think>x",
        "a" * 10**5,
    ]
    assert rewards.think_format([[{"content": text}] for text in texts]) == [1, 1, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("prefix", ["", "async "])
@pytest.mark.slow
def test_verls_compute_score_runs_as_it_is(optimise, tmp_path, prefix):
    (tmp_path / "verl.py").write_text(
        f"{prefix}def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert data_source == 'openai/gsm8k' and extra_info['answer'].replace(',', '').endswith(ground_truth)\n"
        "    return {'score': len(solution_str), 'acc': True, 'pred': 'text'}\n"
    )
    flags = {"data_path": real_data("math/gsm8k_test_verl.parquet"), "max_prompt_seq_len": 110, "eval_fraction": 0}
    folder = optimise(None, reward_function=f"{tmp_path / 'verl.py'}:compute_score", max_steps=1, **flags)
    assert all(row["reward"] == len(row["answer"]) for row in read_rows(folder / "rollouts.jsonl"))
    assert metrics(folder, "logged/acc") == [1]


@pytest.mark.slow
def test_trls_helpers_and_ours_run_by_their_module_names(optimise, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(trl_folder(TRL_CURRENT))
    monkeypatch.setenv("PYTHONPATH", str(trl_folder(TRL_CURRENT)))  # it grades in a process of its own
    (tmp_path / "made.py").write_text("import trl.rewards\nlong = trl.rewards.get_soft_overlong_punishment(12, 12)\n")
    entries = [
        f"trl.rewards:{name}" for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
    ]
    entries += [f"{tmp_path / 'made.py'}:long", "tercet.rewards:math_answer", "tercet.rewards:think_format"]
    data = write_rows(tmp_path / "sums.jsonl", [{"question": f"{it} + 1?", "answer": it + 1} for it in range(8)])
    folder = optimise(None, reward_function=entries, data_path=data, max_steps=1, eval_fraction=0)
    for row in read_rows(folder / "rollouts.jsonl"):
        assert row["reward/long"] == approx(-len(row["answer_ids"]) / 12)
        assert row["solution"] == json.dumps(row["columns"]["answer"]) and row["reward/accuracy_reward"] == 0
    for name in [name for name in sys.modules if name.split(".")[0] == "trl"]:
        del sys.modules[name]
