"""Step 3."""

import re
import runpy

import numpy as np
import pytest
import torch
import transformers
from pytest import approx
from safetensors.torch import load_file

from tercet.utils.errors import UserError
from tercet.utils.generation.cached_attention import Decode
from tercet.utils.options.recipe import BUNDLED
from tests.families import save, small_config
from tests.support import (
    function,
    metrics,
    read_rows,
    same_weights,
    save_model,
    summary,
    tercet,
    train_tokenizer,
    weights,
    write_rows,
)


def test_what_a_run_leaves(train, assets):
    folder = train("rlhf", temperature=0.7)
    line, found = read_rows(folder / "metrics.jsonl")[0], summary(folder)
    assert {"reward", "kl", "entropy", "answer_length", "stop_rate", "clip_fraction", "generate_seconds"} <= set(line)
    assert line["answers"] == 8 and abs(line["kl"]) < 1e-4 and max(metrics(folder, "sampler_mismatch")) < 1e-5
    assert found["fast_path"] and found["before"]["kl"] == 0 != found["after"]["kl"]
    assert all((folder / name / "tercet.json").exists() for name in ("actor", "critic", "actor_best"))

    # The reward is the reward model's raw score at the end token, even where the answer never reached one.
    scorer = transformers.AutoModelForSequenceClassification.from_pretrained(assets / "reward")
    tokenizer, rollouts = (
        transformers.AutoTokenizer.from_pretrained(folder / "actor"),
        read_rows(folder / "rollouts.jsonl"),
    )
    assert {row["stopped"] for row in rollouts} == {True, False}
    for row in rollouts:
        assert row["stopped"] == (row["answer_ids"][-1] in (0, 400))
        prompt = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}], add_generation_prompt=True)
        ids = [*prompt["input_ids"], *row["answer_ids"][: -1 if row["stopped"] else None], 400]
        assert scorer(torch.tensor([ids])).logits.item() == approx(row["reward"], abs=1e-4)


def test_ratios_are_one_at_learning_rate_zero_despite_dropout_in_the_config(optimise, tmp_path):
    actor = save_model(tmp_path / "actor", "gpt2", attn_pdrop=0.1, resid_pdrop=0.1, embd_pdrop=0.1)
    flags = {"per_device_training_batch_size": 3, "ppo_epochs": 2, "clip_range": 1e-4, "critic_warmup_steps": 0}
    folder = optimise("letter", actor_model_name_or_path=actor, actor_learning_rate=0, **flags)
    assert metrics(folder, "ratio") == approx([1] * 3, abs=1e-5) and metrics(folder, "clip_fraction") == [0] * 3


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo", "dapo", "dr_grpo", "gspo", "cispo"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_held_out_reward_follows_the_sign(optimise, algorithm, sign):
    flags = {
        "max_steps": 12,
        "num_train_epochs": 9,
        "actor_learning_rate": 4e-3,
        "missing_eos_penalty": 0,
        "num_generations": 4,
    }
    found = summary(
        optimise("letter", algorithm=algorithm, reward_weights=sign, eval_fraction=0.4, eval_interval=0, **flags)
    )
    before, after = (found[when]["reward/letter"] for when in ("before", "after"))
    assert sign * (after - before) > 0.3 * before
    assert found["verdict"]["win_rate"] > 0.6


def test_answers_that_never_stop_are_penalised(optimise):
    flags = {
        "max_steps": 10,
        "num_train_epochs": 9,
        "actor_learning_rate": 4e-3,
        "max_answer_seq_len": 4,
        "num_generations": 3,
    }
    found = summary(optimise("constant", eval_fraction=0.4, eval_interval=0, **flags))
    assert found["after"]["stop_rate"] > found["before"]["stop_rate"] + 0.3
    assert any(warning.startswith("Step 9: Rewards are saturated") for warning in found["warnings"])  # 24 answers each


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo"])
@pytest.mark.slow
def test_a_rewards_level_and_scale_change_no_update(optimise, algorithm):
    plain, shifted = (optimise(name, name, algorithm=algorithm, eval_fraction=0) for name in ("letter", "shifted"))
    assert metrics(shifted, "grad_norm") == approx(metrics(plain, "grad_norm"), rel=1e-4)
    assert min(metrics(shifted, "reward")) > 1000


@pytest.mark.slow
def test_collapse_is_announced_and_the_earlier_policy_kept(optimise, capsys):
    folder = optimise(
        "brevity",
        max_steps=25,
        num_train_epochs=9,
        actor_learning_rate=1e-2,
        kl_coef=0,
        eval_interval=2,
        num_generations=2,
    )
    found = summary(folder)
    assert "collapsing to empty answers" in capsys.readouterr().err
    assert found["after"]["empty_rate"] > 0.9 and found["best"]["empty_rate"] < 0.5 and found["best"]["step"] < 25
    assert "Use actor_best/" in found["verdict"]["text"][-1]
    assert not same_weights(folder / "actor", folder / "actor_best")


def test_a_fresh_critic_warms_up_alone(optimise):
    folder = optimise("letter", critic_warmup_steps=2)
    assert [norm > 0 for norm in metrics(folder, "grad_norm")] == [False, False, True]
    assert min(metrics(folder, "critic_grad_norm")) > 0


def test_rewards_combine_and_are_logged_apart(train, assets):
    functions = [function("letter"), function("column")]
    folder = train(
        "rlhf",
        reward_model_name_or_path=assets / "reward",
        reward_function=functions,
        reward_weights=[2, -1, 0],
        judge_function=function("brevity"),
    )
    line = read_rows(folder / "metrics.jsonl")[0]
    assert line["reward"] == approx(2 * line["reward/model"] - line["reward/letter"]) and line["reward/column"] >= 1
    assert "judge" not in line and summary(folder)["after"]["judge"] == -summary(folder)["after"]["answer_length"]


def test_functions_get_messages_where_the_data_has_them(optimise, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"Q{index}"}], "extra": {"value": 3}} for index in range(8)]
    folder = optimise("conversational", data_path=write_rows(tmp_path / "rows.jsonl", rows), max_steps=1)
    assert metrics(folder, "reward") == [3]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", r"pairs.jsonl, line 8 \(answer.*ZeroDivisionError"),
        ("infinite", r"returned inf.*pairs.jsonl, line \d+"),
    ],
)
def test_a_failing_function_names_the_row_and_leaves_the_checkpoint(optimise, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        optimise(name, save_steps=1, eval_fraction=0, per_device_generation_batch_size=80, num_train_epochs=3)
    assert (tmp_path / "out/checkpoints/step-1/state.json").exists()


def test_mistakes_are_refused(optimise, train, assets, tmp_path):
    with pytest.raises(UserError, match=r"returned 1 values for \d+ answers"):
        optimise("too_few")
    with pytest.raises(UserError, match="missing 1 required positional argument: 'extra'"):
        optimise("conversational", dry_run=True)
    with pytest.raises(UserError, match="no function 'absent'"):
        optimise("absent")
    with pytest.raises(UserError, match="no trained scoring head"):
        train("rlhf", critic_model_name_or_path=assets / "sft")
    short = save_model(
        tmp_path / "short",
        kind=transformers.AutoModelForSequenceClassification,
        num_labels=1,
        max_position_embeddings=32,
    )
    with pytest.raises(UserError, match=r"is 60, but .*short has only 32 positions"):
        train("rlhf", reward_model_name_or_path=short)


def test_a_bert_scorer_reads_text_not_the_actors_ids(train, tmp_path):
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *"abcdefghijklmnopqrstuvwxyz",
        *(f"##{it}" for it in "abcdefghijklmnopqrstuvwxyz"),
    ]
    tokenizer = transformers.BertTokenizer(vocab={token: id_ for id_, token in enumerate(vocabulary)})
    shape = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "initializer_range": 0.5,
    }
    kind = transformers.AutoModelForSequenceClassification
    bert = save_model(tmp_path / "bert", "bert", tokenizer, kind, id2label={0: "BAD", 1: "GOOD"}, **shape)
    flags = {
        "actor_model_name_or_path": save_model(tmp_path / "neox", "gpt_neox"),
        "critic_model_name_or_path": None,
        "reward_model_name_or_path": bert,
    }
    with pytest.raises(UserError, match=r"BAD, GOOD.*--reward_label"):
        train("rlhf", **flags)
    with pytest.raises(UserError, match="--reward_model_name_or_path instead"):
        train("rlhf", **flags | {"critic_model_name_or_path": bert})
    folder, model = train("rlhf", **flags, reward_label="good"), kind.from_pretrained(bert)
    for row in read_rows(folder / "rollouts.jsonl"):
        assert model(**tokenizer([row["prompt"]], [row["answer"]], return_tensors="pt")).logits[0, 1].item() == approx(
            row["reward"], abs=1e-4
        )
    assert 0 < summary(folder)["after"]["reward/model/probability"] < 1


def test_a_reward_model_with_its_own_tokenizer_and_template(train, opt, capsys):
    scorer = train("reward", "scorer", model_name_or_path=opt, eot_token=None, max_steps=1)
    row = read_rows(train("rlhf", reward_model_name_or_path=scorer, max_steps=1) / "rollouts.jsonl")[0]
    capsys.readouterr()
    tercet("score", model_name_or_path=scorer, prompt=row["prompt"], answer=row["answer"])
    assert float(capsys.readouterr().out.split("answer: ")[1].split()[0]) == approx(row["reward"], abs=1e-4)


def test_the_moving_average(train, assets):
    folder = train("rlhf", enable_ema=True, ema_decay=0.75, max_steps=1)
    start, end, average = (
        load_file(it / "model.safetensors") for it in (assets / "sft", folder / "actor", folder / "actor_ema")
    )
    torch.testing.assert_close(
        average, {name: 0.75 * start[name] + 0.25 * end[name] for name in start}, atol=1e-6, rtol=0
    )
    assert not same_weights(folder / "actor", folder / "actor_ema")


def test_the_kl_coefficient_adapts_towards_its_target(train):
    assert metrics(train("rlhf", kl_coef=1, kl_target=100, kl_horizon=8), "kl_coef") == approx([1, 0.8, 0.64])


def test_the_pretraining_loss_is_mixed_in(train, tmp_path):
    (tmp_path / "text.txt").write_text("zzz qqq zzz\n" * 100)
    folder = train(
        "rlhf", unsupervised_dataset_name=tmp_path / "text.txt", unsup_coef=10, max_steps=6, actor_learning_rate=1e-2
    )
    losses = metrics(folder, "unsupervised_loss")
    assert losses[-1] < 0.7 * losses[0] and metrics(folder, "loss") == approx(10 * np.array(losses), abs=1e-3)


@pytest.mark.parametrize("family", ["bloom", "rwkv"])
@pytest.mark.slow
def test_the_plain_path_trains_too(optimise, tmp_path, family):
    folder = optimise("letter", actor_model_name_or_path=save(small_config(family), tmp_path / "actor"))
    assert not summary(folder)["fast_path"] and max(metrics(folder, "sampler_mismatch")) < 1e-5 and weights(folder)


def test_wrong_decoding_is_noticed_at_the_start(train, monkeypatch, capsys):
    monkeypatch.setattr(Decode, "__call__", lambda self, query, *_: query)
    folder = train("rlhf", max_steps=1)
    assert re.search(r"actor \(.*plain path, because decoding is off", capsys.readouterr().err)
    assert not summary(folder)["fast_path"] and metrics(folder, "sampler_mismatch")[0] < 1e-5


def test_gsm8ks_reward():
    exact_match = runpy.run_path(BUNDLED / "gsm8k_reward.py")["exact_match"]
    texts = ["3 times 400 is $1,200.", "#### 1200.0 (not 7)", "1200 less 1 is 1199", "-1200", "No idea"]
    assert exact_match(texts, ["3 * 400 = 1200\n#### 1,200"] * 5) == [1, 1, 0, 0, 0]


def test_a_scorer_that_cuts_answers_says_so(train, assets, tmp_path, capsys):
    """Its tokens are bytes, so it needs more positions than the actor does."""
    kind = transformers.AutoModelForSequenceClassification
    scorer = save_model(
        tmp_path / "bytes", "llama", train_tokenizer(257), kind, num_labels=1, max_position_embeddings=60
    )
    folder = train("rlhf", reward_model_name_or_path=scorer, max_steps=1)
    assert summary(folder)["after"]["reward/model/cut"] > 0 and "scored only a part" in str(summary(folder)["warnings"])
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Q", "completion": "long " * it} for it in (1, 200)])
    for model in (scorer, assets / "reward"):
        capsys.readouterr()
        tercet("score", model_name_or_path=model, data_path=rows)
        output, log = capsys.readouterr()
        assert ['"cut": true' in line for line in output.splitlines()] == [False, True] and "1 rows were cut" in log
