"""Files as people save them, and files that are broken."""

import bz2
import csv
import gzip
import json
import lzma

import datasets
import pyarrow
import pytest

from tercet.utils import load_hf_tokenizer
from tercet.utils.data import readers
from tercet.utils.errors import UserError
from tests.support import write_rows

ANSWERS = ["NA", "null", "007", "2024-01-05", "1.50", "72", 'Say "hi", then\nleave; é']
ROWS = [{"prompt": f"Question {index}?", "completion": answer} for index, answer in enumerate(ANSWERS)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)


def table(delimiter, header=("prompt", "completion")):
    cells = [header, *([row["prompt"], '"' + row["completion"].replace('"', '""') + '"'] for row in ROWS)]
    return "".join(delimiter.join(row) + "\n" for row in cells)


SAVED = {
    "plain.jsonl": LINES,
    "bom-crlf.jsonl": "\ufeff" + LINES.replace("\n", "\r\n"),
    "blank.jsonl": "\n \n" + LINES.replace("}\n", '}\n\n{}\n{"prompt": "", "completion": null}\n'),
    "names.jsonl": LINES.replace('"prompt"', '" Prompt "').replace('"completion"', '"COMPLETION"'),
    "numbers.jsonl": LINES.replace('"1.50"', "1.50").replace('"72"', "72"),
    "extra.jsonl": LINES.replace("{", '{"id": 1, "source": "web", "meta": {"a": []}, ', 3),
    "lines-in.json": LINES,
    "array.json": json.dumps(ROWS),
    "pretty.json": "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped.json": json.dumps({"data": ROWS}, indent=2),
    "wrapped-by-hand.json": '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "\n]}",
    "wrapped-and-long.json": json.dumps({"data": ROWS})[:-1] + " " * readers.MAX_ROW_CHARACTERS + "}",
    "plain.csv": table(","),
    "EXCEL.CSV": "\ufeff" + table(";", ("Prompt", " Completion")).replace("\n", "\r\n") + ";\r\n;\r\n",
    "blank.csv": "\n" + table(",").replace('"\n', '"\n\n'),
    "sep.csv": "sep=;\n" + table(";"),
    "joined.csv": table(",") + "prompt,completion\n",
    "plain.tsv": table("\t"),
}


@pytest.fixture
def expected(dump, tmp_path):
    return dump(write_rows(tmp_path / "clean.jsonl", ROWS))


def test_text_stays_what_it_is(expected, base):
    tokenizer = load_hf_tokenizer(base)
    texts = [tokenizer.decode(row["input_ids"][:-1]) for row in expected]
    assert texts == [f"Human: {row['prompt']}\n\nAssistant: {row['completion']}" for row in ROWS]


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(name, dump, expected, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name].encode())
    assert dump(tmp_path / name) == expected


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compression(suffix, dump, expected, tmp_path):
    compress = {
        "gz": gzip.compress,
        "bz2": bz2.compress,
        "xz": lzma.compress,
        "zst": lambda it: pyarrow.compress(it, "zstd"),
    }
    (tmp_path / f"rows.csv.{suffix}").write_bytes(compress[suffix](table(",").encode()))
    assert dump(tmp_path / f"rows.csv.{suffix}") == expected


def test_parquet_folders_globs_and_saved_data_sets(dump, expected, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    datasets.Dataset.from_list(ROWS[:3]).to_parquet(folder / "a.parquet")
    write_rows(folder / "b [1].jsonl", ROWS[3:])
    for ignored in ("README.txt", "LICENSE.txt", ".hidden.jsonl", "notes.md"):
        (folder / ignored).write_text("not data")
    whole = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=whole, test=whole.select([0])).save_to_disk(tmp_path / "saved")
    for entry in (folder, folder / "*", [folder / "a.parquet", folder / "b [1].jsonl"], tmp_path / "saved"):
        assert dump(entry) == expected
    assert dump(tmp_path / "saved/test") == expected[:1]


def test_no_file_of_a_folder_is_skipped_unsaid_and_only_data_is_trained_on(train, dump, expected, tmp_path, capsys):
    (folder := tmp_path / "data").mkdir()
    write_rows(folder / "license_renewal.jsonl", ROWS)
    held_out = write_rows(folder / "more.jsonl", [{"prompt": "Held out?", "completion": "Yes"}])
    (folder / "notes.md").write_text("not data")
    flags = {"data_path": folder, "eval_data_path": held_out, "dump_samples": folder / "dump.jsonl"}
    train("sft", "data/out", **flags)
    capsys.readouterr()
    assert dump(folder, eval_data_path=held_out) == expected
    report = capsys.readouterr().out
    assert "as held out: more.jsonl" in report and "as not data: notes.md" in report
    assert "as Tercet's own output: dump.jsonl, out/" in report
    train("sft", "data/out", **flags)
    assert "already holds this run" in capsys.readouterr().err


def test_messages_in_a_table_or_in_parquet_give_the_tokens_that_they_give_in_json(dump, tmp_path):
    def row(name, **arguments):
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
        }
        return {"prompt": [{"role": "user", "content": name}], "completion": [call]}

    rows = [row("weather", city="Oslo"), row("price", item="tea")]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    for name, spell in {"json.csv": json.dumps, "pandas.csv": repr}.items():
        with (tmp_path / name).open("w") as stream:
            csv.writer(stream).writerows([rows[0], *(map(spell, it.values()) for it in rows)])
    plain = dump(write_rows(tmp_path / "rows.jsonl", rows))
    assert all(dump(tmp_path / name) == plain for name in ("rows.parquet", "json.csv", "pandas.csv"))


BROKEN = {
    "empty.jsonl": (b"\n", "empty.jsonl is empty"),
    "header.csv": (b"prompt,completion\n", "header.csv is empty"),
    "cut.jsonl": (LINES.encode() + b'{"prompt": "a', r"cut.jsonl, line 8, column \d+: not valid JSON"),
    "comma.json": (b'[\n{"prompt": "a"},\n]', "comma.json, line 3"),
    "twice.jsonl": (b'{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
    "case.jsonl": (b'{"prompt": "a", "Prompt": "b"}', "line 1, field 'Prompt'"),
    "object.jsonl": (b'{"instruction": "a", "output": {"b": 1}}', "object.jsonl, line 1, field 'output'.*an object"),
    "role.json": (b'[{"messages": [{"role": "pirate", "content": "a"}]}]', r"row 1, field 'messages\[0\]'.*'pirate'"),
    "nested.json": (b'[{"question": [[{"role": "pirate", "content": "a"}]]}]', "unknown role 'pirate'"),
    "lists.json": (b'[["a", "b"]]', "row 1: expected an object"),
    "ragged.csv": (b"prompt,completion\na,b\nc,d,e\n", "ragged.csv, line 3: 3 fields"),
    "quote.csv": (b'prompt,completion\na,"b\nc,d\n', "quote.csv, line 2"),
    "twice.csv": (b"prompt,Prompt\na,b\n", "more than one column"),
    "unknown.csv": (b"Q,A\na,b\n", "no layout.*--columns ROLE=NAME.*\n  'Q': 'a'\n  'A': 'b'$"),
    "prompts.csv": (b"prompt,reply\na,b\n", "no answer.*--columns ROLE=NAME.*\n  'prompt': 'a'\n  'reply': 'b'$"),
    "title.csv": (b"Answers 2026,\n\nprompt,answer\na,b\n", "title.csv, line 1: 'Answers 2026' is a title"),
    "quotes.tsv": (b'prompt\tanswer\na\t"b\nc\td\ne\tf"\n', "quotes.tsv, line 2: a quote opens here"),
    "label.csv": (b"prompt,answer,label\na,b,true\nc,d,flase\n", "line 3, field 'label': expected true or false"),
    "talk.csv": (b"prompt,answer\n\"[{'role': 'user', 'content': 'a\",b\n", "line 2, field 'prompt': expected JSON"),
    "latin.csv": ("prompt,completion\né,b\n".encode("latin-1"), "not UTF-8"),
    "wide.csv": (table(",").encode("utf-16"), "not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-20], "Cannot read"),
    "fake.parquet": (b"text", "Cannot read"),
    "book.xlsx": (b"PK", "Cannot tell what"),
    "huge.jsonl": (b'{"prompt": "' + b"a" * readers.MAX_ROW_CHARACTERS, "line 1: over the limit"),
    "huge.json": (json.dumps([{"prompt": "a" * readers.MAX_ROW_CHARACTERS}]).encode(), "row 1: over the limit"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_named_with_its_cause(name, dump, tmp_path):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(UserError, match=BROKEN[name][1]):
        dump(tmp_path / name)


def test_a_missing_file(dump):
    with pytest.raises(UserError, match=r"data/missing\.jsonl does not exist"):
        dump("data/missing.jsonl")


def test_unusable_rows_are_counted_up_to_a_tenth(dump, tmp_path, capsys):
    good = [{"prompt": f"q{index}", "chosen": "a", "rejected": "b"} for index in range(27)]
    bad = [
        {"prompt": "q", "chosen": "a", "rejected": "a"},
        {"prompt": "q", "chosen": "a"},
        good[0] | {"prompt": "\ud83d"},
    ]
    assert len(dump(write_rows(tmp_path / "rows.jsonl", good + bad), "reward")) == 27
    report = capsys.readouterr().out
    assert "30 rows read, 27 kept, 0 cut, 3 dropped" in report
    assert f"1 dropped: identical answers (such as {tmp_path}/rows.jsonl, line 28)" in report
    with pytest.raises(UserError, match=r"3 of 29 rows are unusable.*--max_unusable_fraction"):
        dump(write_rows(tmp_path / "rows.jsonl", good[1:] + bad), "reward")
    assert len(dump(tmp_path / "rows.jsonl", "reward", max_unusable_fraction=0.2)) == 26
