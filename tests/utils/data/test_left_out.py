"""The warning about a column of prose that no prompt holds."""

import pytest

from tercet.utils import load_hf_tokenizer
from tercet.utils.data.records import Records
from tercet.utils.data.sources import open_source
from tercet.utils.options.flags import DataFlags
from tercet.utils.tokens.templates import turn
from tests.support import function, real_data, tercet, write_rows

QUESTION, FACTS = "How many things are there?", "A shelf holds 2 cups and 3 plates."
WORKED = "Two cups and three plates make five things."
ROW = {"question": QUESTION, "answer": "5"}
WARNING = f"the column 'facts' is left out of the prompts. It holds text such as '{FACTS}'"


@pytest.fixture
def warnings(tmp_path):
    def run(*rows, use="answers", **flags):
        return Records(open_source(str(write_rows(tmp_path / "rows.jsonl", rows))), DataFlags(**flags), use).warnings

    return run


@pytest.mark.parametrize(
    "row",
    [
        ROW | {"facts": FACTS},
        ROW | {"facts": [FACTS, FACTS]},
        ROW | {"facts": "架子上有两个杯子和三个盘子。"},
        {"facts": FACTS, "messages": [turn("user", QUESTION), turn("assistant", WORKED)]},
        {"facts": FACTS, "prompt": QUESTION, "chosen": "5", "rejected": "6"},
    ],
)
def test_prose_that_is_left_out_gets_a_warning(warnings, row):
    (warning,) = warnings(row)
    example = row["facts"] if isinstance(row["facts"], str) else FACTS
    assert "the column 'facts' is left out" in warning and example in warning


def test_a_column_that_few_rows_fill_gets_a_warning(warnings):
    (warning,) = warnings(*[ROW] * 300, ROW | {"facts": FACTS})
    assert WARNING in warning


@pytest.mark.parametrize(
    "row",
    [
        ROW | {"uid": "a-1", "level": "Level 3", "created": "Sat Jan 2 18:27:14 UTC 2027", "equation": "( 2.0 + 3.0 )"},
        ROW | {"problem_source": "A school book of sums, second edition", "paperTitle": "On the counting of cups"},
        {"question": QUESTION, "ground_truth": WORKED, "r1_solution_1": WORKED, "reference": WORKED, "rubric": WORKED},
        ROW | {"solution": WORKED, "info": '{"kind": "a sum of two small numbers"}'},
        ROW | {"text": f"Answer the question below.\n### Question: {QUESTION}\n### Answer: 5"},
        {"prompt": QUESTION, "messages": [turn("user", QUESTION), turn("assistant", WORKED)], "said": WORKED},
        ROW | {"body": FACTS, "question_concat": f"{FACTS} {QUESTION}"},
    ],
)
def test_ordinary_columns_get_none(warnings, row):
    assert warnings(row, use="prompts") == []


def test_a_repeated_name_and_a_column_beside_plain_text_get_none(warnings):
    assert warnings(*[ROW | {"collection": "Sums for the first grade"}] * 4) == []
    assert warnings({"text": WORKED, "abstract": FACTS}) == []


def test_the_flags_that_the_warning_names_work(dump, base, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", [ROW | {"facts": FACTS}])

    def run(**flags):
        text = load_hf_tokenizer(base).decode(dump(data, **flags)[0]["input_ids"])
        return FACTS in text, capsys.readouterr().err

    for _ in ("encoded", "from the cache"):
        is_in_prompt, log = run()
        assert not is_in_prompt and WARNING in log and "context=facts" in log and "--ignore_columns facts" in log
    is_in_prompt, log = run(columns="context=facts")
    assert is_in_prompt and "left out" not in log
    is_in_prompt, log = run(ignore_columns="facts")
    assert not is_in_prompt and "left out" not in log


@pytest.mark.parametrize("command", ["generate", pytest.param("evaluate", marks=pytest.mark.slow)])
def test_commands_that_only_answer_warn_too(base, tmp_path, capsys, command):
    flags = {
        "generate": {"output_path": tmp_path / "out.jsonl", "max_new_tokens": 1},
        "evaluate": {"output_dir": tmp_path / "out", "max_answer_seq_len": 1, "reward_function": function("letter")},
    }
    data = write_rows(tmp_path / "rows.jsonl", [ROW | {"facts": FACTS}])
    tercet(command, model_name_or_path=base, data_path=data, **flags[command])
    assert WARNING in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "instruction/alpaca_history_zh.json.gz",
        "instruction/sharegpt_identity.json.gz",
        "math/gsm8k_test_verl.parquet",
        "preference/polite_pairs.json.gz",
        "summarisation/scitldr_dev.jsonl.gz",
    ],
)
def test_public_files_get_none(name):
    assert Records(open_source(str(real_data(name))), DataFlags(), "prompts").warnings == []
