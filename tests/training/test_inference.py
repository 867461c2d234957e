"""`tercet generate` and `tercet evaluate`."""

import json
from unittest.mock import patch

import pytest
import torch
import transformers
from pytest import approx

from tercet.training.inference.answer_file import AnswerFile
from tercet.utils.errors import UserError
from tests.support import (
    function,
    on_ranks,
    read_rows,
    save_model,
    summary,
    tercet,
    train_tokenizer,
    words,
    write_rows,
)

LETTER, EVEN = function("letter"), function("even")
ROWS = [
    {
        "id": at,
        "question": f"How can I do {'it ' * (at % 7)}{at}?",
        "answer": "THEIRS",
        "score": at,
        "generated_by": "x",
    }
    for at in range(40)
]


@pytest.fixture
def flags(assets, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    return {"model_name_or_path": assets / "sft", "data_path": data, "max_new_tokens": 10}


@pytest.fixture
def generate(flags, tmp_path):
    def run(name="out.jsonl", **more):
        tercet("generate", **flags | {"output_path": tmp_path / name} | more)
        return read_rows(tmp_path / name)

    return run


def test_answers_come_in_the_rows_order_with_their_columns(generate, assets):
    lines = generate(temperature=0)
    assert [{name: line[name] for name in ROWS[0]} for line in lines] == ROWS
    model, tokenizer = (
        it.from_pretrained(assets / "sft") for it in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    for line in lines[:5]:
        prompt = tokenizer.apply_chat_template(line["generated_messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=10)[0, len(prompt) :]
        assert line["generated_text"] == tokenizer.decode(ids, skip_special_tokens=True)
    assert generate("top.jsonl", top_p=1e-6) == lines


def test_batches_and_a_kill_change_no_answer(generate, tmp_path):
    whole, add = generate("whole.jsonl", num_generations=2), AnswerFile.add

    def killed(self, *rest):
        if self.summary.get("prompts") == 16:
            with self._partial.open("a") as stream:
                stream.write('{"half a')
            raise KeyboardInterrupt
        add(self, *rest)

    with patch.object(AnswerFile, "add", killed), pytest.raises(KeyboardInterrupt):
        generate(num_generations=2, per_device_generation_batch_size=2)
    assert not (tmp_path / "out.jsonl").exists()
    with patch.object(AnswerFile, "add", autospec=True, side_effect=add) as adding:
        assert generate(num_generations=2) == whole == generate(num_generations=2)
    assert [call.args[2]["prompts"] for call in adding.call_args_list] == [24]


def test_no_other_file_is_replaced(generate, flags, tmp_path):
    first = generate()
    with pytest.raises(UserError, match="differ in: --seed"):
        generate(seed=1)
    assert generate(seed=1, overwrite=True) != first
    for name in ("mine.jsonl", "out.jsonl"):
        (tmp_path / name).write_text("{}\n")
    for name, message in {"mine.jsonl": "no record", "out.jsonl": "no record", "rows.jsonl": "is an input"}.items():
        with pytest.raises(UserError, match=message):
            generate(name, overwrite=True)
    assert read_rows(tmp_path / "mine.jsonl") == [{}] and read_rows(flags["data_path"]) == ROWS


@pytest.mark.slow
def test_two_jobs_cannot_write_one_file(generate):
    def meanwhile(*given, add=AnswerFile.add):
        with pytest.raises(UserError, match=r"Another job is writing to .*out.jsonl.*--output_path"):
            generate()
        add(*given)

    with patch.object(AnswerFile, "add", meanwhile):
        assert len(generate()) == len(ROWS)


def test_the_best_of_n_trains_in_step_1_as_it_is(generate, dump, assets, tmp_path):
    chosen = {"num_generations": 3, "reward_function": LETTER, "max_new_tokens": 3, "system_prompt": "Be kind."}
    every, best = generate("all.jsonl", **chosen), generate(keep_best=True, **chosen)
    groups = [every[at : at + 3] for at in range(0, 120, 3)]
    assert best == [max(it, key=lambda line: (line["generated_stopped"], line["generated_reward"])) for it in groups]

    best = [line for line in best if line["generated_text"].strip()]
    tokenizer, rows = (
        transformers.AutoTokenizer.from_pretrained(assets / "sft"),
        dump(tmp_path / "out.jsonl", model=assets / "sft", columns="prompt=question", max_unusable_fraction=1),
    )
    assert {line["generated_stopped"] for line in best} == {True, False}
    for line, row in zip(best, rows, strict=True):
        trained = tokenizer.decode([id_ for id_, marked in zip(*row.values(), strict=True) if marked])
        assert trained.strip() == (line["generated_text"] + "<|end|>" * line["generated_stopped"]).strip()
        assert "Be kind." in tokenizer.decode(row["input_ids"])


def test_pairs_train_in_dpo_as_they_are(generate, dump, assets, tmp_path):
    pairs = generate(preference_pairs=True, num_generations=4, reward_model_name_or_path=assets / "reward")
    assert all(it["generated_reward"] > it["generated_rejected_reward"] for it in pairs)
    tokenizer, rows = (
        transformers.AutoTokenizer.from_pretrained(assets / "sft"),
        dump(tmp_path / "out.jsonl", "dpo", assets / "sft", max_unusable_fraction=0.5),
    )
    assert pairs[0]["generated_rejected"][-1]["content"].strip() in tokenizer.decode(rows[0]["rejected"]["input_ids"])
    assert len(rows) > 20 and all("THEIRS" not in tokenizer.decode(it["chosen"]["input_ids"]) for it in rows)


@pytest.mark.slow
def test_two_ranks_write_the_same_files(generate, flags, assets, tmp_path):
    judged = {"model_name_or_path": [assets / "base", assets / "sft"], "data_path": flags["data_path"]}
    judged |= {"reward_function": EVEN, "max_answer_seq_len": 6}
    commands = [words("generate", output_path=tmp_path / f"{it}.jsonl", zero_stage=it, **flags) for it in (0, 3)]
    on_ranks(tmp_path, [*commands, words("evaluate", output_dir=tmp_path / "two", zero_stage=3, **judged)])
    assert read_rows(tmp_path / "0.jsonl") == read_rows(tmp_path / "3.jsonl") == generate()
    assert (
        summary(tmp_path / "two")["verdict"]
        == summary(tercet("evaluate", output_dir=tmp_path / "one", **judged))["verdict"]
    )


def test_evaluate_gives_step_3s_verdict(train, assets, tmp_path):
    run = train("rlhf", actor_learning_rate=1e-2, eval_interval=0)
    flags = {"data_path": assets / "pairs.jsonl", "eval_fraction": 0.15, "max_answer_seq_len": 12}
    flags |= {"reward_model_name_or_path": assets / "reward", "output_dir": tmp_path / "evaluation"}
    found = summary(tercet("evaluate", model_name_or_path=[assets / "sft", run / "checkpoints/step-3"], **flags))
    for name in ("wins", "ties", "losses", "gain", "p_value"):
        assert found["verdict"][name] == approx(summary(run)["verdict"][name], abs=1e-5)
    with pytest.raises(UserError, match="holds another evaluation"):
        tercet("evaluate", model_name_or_path=run, **flags)
    with pytest.raises(UserError, match="not an evaluation's"):
        tercet("evaluate", model_name_or_path=run, **flags | {"output_dir": run, "overwrite": True})


def test_evaluate_under_a_recipe_takes_its_held_out_prompts_but_not_its_end_token(assets, tmp_path):
    recipe = {"data_path": assets / "pairs.jsonl", "add_eot_token": True, "eot_token": "<|x|>", "max_answer_seq_len": 2}
    (file := tmp_path / "recipe.yaml").write_text("".join(f"{name}: {it}\n" for name, it in recipe.items()))
    flags = {"model_name_or_path": assets / "base", "reward_function": LETTER}
    found = summary(tercet("evaluate", config=file, output_dir=tmp_path / "a", **flags))
    assert found["prompts"] < 10 and found["identity"][1]["end token"] == "<|endoftext|>"
    rows = {"eval_data_path": write_rows(tmp_path / "few.jsonl", ROWS[:3]), "max_answer_seq_len": 2}
    assert summary(tercet("evaluate", output_dir=tmp_path / "b", **flags, **rows))["prompts"] == 3


def test_evaluate_takes_models_with_other_tokenizers(flags, assets, tmp_path):
    """One of them needs so many tokens that some prompts are too long for it."""
    other = save_model(tmp_path / "<other>", "gpt2", train_tokenizer(260))
    limits = {"max_prompt_seq_len": 44, "max_answer_seq_len": 5, "data_path": flags["data_path"]}
    models = [assets / "sft", other, assets / "base"]
    folder = tercet("evaluate", model_name_or_path=models, reward_function=EVEN, output_dir=tmp_path / "out", **limits)
    found, outcomes = summary(folder), read_rows(folder / "outcomes.jsonl")
    assert 0 < found["prompts"] == len(outcomes) < 40 and ["verdict" in it for it in found["models"]] == [
        False,
        True,
        True,
    ]
    assert all(len({it["prompt"] for it in line["models"]}) == 1 for line in outcomes)
    page = (folder / "report.html").read_text()
    assert "pass@4" in page and "&lt;other&gt;" in page and "<other>" not in page


def test_score_keeps_the_rows_columns(assets, tmp_path, capsys):
    data = write_rows(tmp_path / "pairs.jsonl", [{"id": 7, "prompt": "Hi", "chosen": "Yes", "rejected": "No"}])
    tercet("score", model_name_or_path=assets / "reward", data_path=data)
    line = json.loads(capsys.readouterr().out)
    assert (line["id"], line["prompt"], line["row_chosen"], type(line["chosen"])) == (7, "Hi", "Yes", float)


def test_compare_reads_a_file_of_prompts(assets, tmp_path, capsys):
    (file := tmp_path / "prompts.txt").write_text("First one?\r\n\r\nSecond one?\r\n", encoding="utf-8-sig")
    models = {"model_name_or_path_baseline": assets / "base", "model_name_or_path_finetune": assets / "sft"}
    tercet("compare", prompts=[file, "Third one?"], max_new_tokens=2, **models)
    assert [line for line in capsys.readouterr().out.splitlines() if "one?" in line] == [
        "First one?",
        "Second one?",
        "Third one?",
    ]
    with pytest.raises(UserError, match=r"missing\.txt does not exist"):
        tercet("compare", prompts="missing.txt", **models)
