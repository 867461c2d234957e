import itertools
import json

import datasets
import pytest

from tercet.utils import load_hf_tokenizer
from tercet.utils.data.layouts import as_dialogue, recognise
from tercet.utils.data.named import JSONFILE, NAMED
from tercet.utils.errors import UserError
from tercet.utils.templates import turn
from tests.support import EOS, real_data, write_rows

Q, GOOD, BAD = turn("user", "Q"), turn("assistant", "good"), turn("assistant", "bad")
EARLIER, RULES = [turn("user", "P"), turn("assistant", "A")], turn("system", "S")
TRANSCRIPT = "\n\nHuman: P\n\nAssistant: A\n\nHuman: Q\n\nAssistant:"


@pytest.mark.parametrize(
    ("row", "prompt", "answers"),
    [
        ({"prompt": "Q", "completion": "good"}, [Q], [GOOD]),
        ({"question": "Q", "answer": "good", "system": "S"}, [RULES, Q], [GOOD]),
        ({"question": "Q", "context": "C", "answer": "good"}, [turn("user", "C\n\nQ")], [GOOD]),
        ({"prompt": [RULES, Q], "completion": [GOOD]}, [RULES, Q], [GOOD]),
        ({"prompt": "Q"}, [Q], []),
        ({"instruction": "Q", "input": "", "output": "good", "history": [["P", "A"]]}, [*EARLIER, Q], [GOOD]),
        ({"instruction": "Q", "input": "I", "output": "good"}, [turn("user", "Q\n\nI")], [GOOD]),
        ({"messages": [RULES, Q, GOOD]}, [RULES, Q], [GOOD]),
        ({"messages": json.dumps([Q, GOOD])}, [Q], [GOOD]),
        ({"messages": [{"Role": " User", "content": [{"type": "text", "text": "Q"}]}, GOOD]}, [Q], [GOOD]),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "GPT", "value": "good"}]}, [Q], [GOOD]),
        ({"text": TRANSCRIPT + " good"}, [*EARLIER, Q], [GOOD]),
        ({"prompt": "Q", "chosen": "good", "rejected": "bad"}, [Q], [GOOD, BAD]),
        ({"prompt": TRANSCRIPT, "chosen": "good", "rejected": "bad"}, [*EARLIER, Q], [GOOD, BAD]),
        ({"chosen": TRANSCRIPT + " good", "rejected": TRANSCRIPT + " bad"}, [*EARLIER, Q], [GOOD, BAD]),
        (
            {"chosen": "Q is good", "rejected": "Q is gone"},
            [turn("user", "Q is")],
            [turn("assistant", " good"), turn("assistant", " gone")],
        ),
        ({"prompt": "Q", "chosen": [Q, GOOD], "rejected": [Q, BAD], "messages": [Q, GOOD]}, [Q], [GOOD, BAD]),
        ({"prompt": [Q], "chosen": [GOOD], "rejected": BAD}, [Q], [GOOD, BAD]),
        ({"input": {"messages": [Q]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "answers": ["good", "bad"]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "responses": ["bad", "good"], "scores": [1, 5]}, [Q], [GOOD, BAD]),
        ({"prompt": "Q", "completions": ["bad", "good"], "ranks": [2, 1]}, [Q], [GOOD, BAD]),
    ],
)
def test_layouts(row, prompt, answers):
    conversation = as_dialogue(recognise(row, {}))
    assert (conversation.prompt, conversation.answers) == (prompt, [[answer] for answer in answers])


def test_columns_win_over_known_names(dump, tmp_path):
    conversation = recognise(
        {"prompt": "x", "output": "y", " My Q": "Q", "A": "good"}, {"prompt": "my q", "answer": "A"}
    )
    assert (conversation.prompt, conversation.answers) == ([Q], [[GOOD]])
    with pytest.raises(UserError, match="--columns names 'B'"):
        dump(write_rows(tmp_path / "rows.jsonl", [{"Q": "a", "A": "b"}]), columns=["prompt=Q", "answer=B"])


def trained(row, tokenizer):
    runs = itertools.groupby(zip(row["input_ids"], row["loss_mask"], strict=True), key=lambda token: token[1])
    return [tokenizer.decode([id_ for id_, _ in run]).removesuffix(EOS).strip() for masked, run in runs if masked]


def test_ranked_answers_give_every_untied_pair(dump, base, tmp_path):
    data = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "Q", "answers": ["b", "a", "c", "d"], "scores": [2, 3, 1, 1]}]
    )
    tokenizer = load_hf_tokenizer(base)
    pairs = ["".join(trained(side, tokenizer)[0] for side in row.values()) for row in dump(data, "reward")]
    assert pairs == ["ab", "ac", "ad", "bc", "bd"]


# The first row's trained spans: how many there are, and how the last starts.
REAL = {
    "instruction/alpaca_en.json.gz": (1, 'The spelling of the given phrase "freind" is incorrect'),
    "instruction/alpaca_history_zh.json.gz": (1, "根据维基百科"),
    "instruction/chat_ko.csv": (1, "하루가 또 가네요."),
    "instruction/openai_messages_gsm8k.jsonl.gz": (1, "Natalia sold 48/2"),
    "instruction/openai_tool_calls.jsonl.gz": (
        1,
        '{"name": "get_last_nday_stock_price", "arguments": {"symbol": "BAC"',
    ),
    "instruction/prompt_completion_qasc.jsonl.gz": (1, "beads"),
    "instruction/sharegpt_identity.json.gz": (2, "I can chat with you."),
    "instruction/sharegpt_tools_en.json.gz": (4, "I'm sorry, but as an AI"),
    "math/gsm8k_train_1500.jsonl.gz": (1, "Natalia sold 48/2"),
    "math/gsm8k_test_verl.parquet": None,
    "preference/hh_harmless.jsonl.gz": (3, "No, sorry!"),
    "preference/hh_helpful.jsonl.gz": (2, "Ah.  For people learning it"),
    "preference/message_pairs.jsonl": (1, "Abdulah Hasanagic is the proud owner"),
    "preference/orca_openai_dpo.jsonl.gz": (1, "Step 1: Identify the names"),
    "preference/polite_pairs.json.gz": (1, 'The spelling of the given phrase "freind" is incorrect'),
    "preference/sharegpt_pairs_en.json.gz": (1, "That sounds like a fun and engaging idea!"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL)
def test_real_files_in_each_stage_that_they_suit(name, dump, opt):
    flags = {"model": opt, "add_eot_token": True, "columns": ["prompt=Q", "answer=A"] if name.endswith("csv") else None}
    tokenizer = load_hf_tokenizer(opt, add_special_tokens=EOS)
    assert not any(any(row["loss_mask"]) for row in dump(real_data(name), "rlhf", **flags))
    if REAL[name]:
        rows = dump(real_data(name), **flags)
        spans = trained(rows[0], tokenizer)
        assert (len(spans), spans[-1][: len(REAL[name][1])]) == REAL[name]
        assert all(row["input_ids"][-1] == 50260 != row["input_ids"][-2] and row["loss_mask"][-1] for row in rows)
        assert not any(span.endswith(EOS) for span in spans)
    if name.startswith("preference"):
        chosen, rejected = (trained(side, tokenizer) for side in dump(real_data(name), "reward", **flags)[0].values())
        assert chosen == spans[-1:] != rejected


PASSAGES = {"query": "Q", "positive_passages": [{"text": "good"}], "negative_passages": [{"text": "bad"}]}
DAHOAS = {"prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " good", "rejected": " bad", "response": " good"}
NAMED_ROWS = {
    "Dahoas/rm-static": DAHOAS,
    "Dahoas/full-hh-rlhf": DAHOAS,
    "Dahoas/synthetic-instruct-gptj-pairwise": {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    "yitingxie/rlhf-reward-datasets": {
        "prompt": "\n\nHuman: Q\n\n",
        "chosen": "Assistant: good",
        "rejected": "Assistant: bad",
    },
    "openai/webgpt_comparisons": {
        "question": {"full_text": "Q"},
        "answer_0": "bad (see) [2]",
        "answer_1": "good [1]",
        "score_0": -1.0,
        "score_1": 1.0,
    },
    "stanfordnlp/SHP": {"history": "Q", "human_ref_A": "bad", "human_ref_B": "good", "labels": 0},
    "pvduy/sharegpt_alpaca_oa_vicuna_format": {"prompt": "USER: Q ASSISTANT:", "label": "good"},
    "wangrui6/Zhihu-KOL": {"INSTRUCTION": "Q", "RESPONSE": "good", "SOURCE": "x"},
    "Cohere/miracl-zh-queries-22-12": PASSAGES,
    "Cohere/miracl-ja-queries-22-12": PASSAGES,
    "Hello-SimpleAI/HC3-Chinese": {"question": "Q", "human_answers": ["good", "x"], "chatgpt_answers": ["y"]},
    "mkqa-Chinese": {"query": "x", "queries": {"zh_cn": "Q"}, "answers": {"zh_cn": [{"text": "good"}]}},
    "mkqa-Japanese": {"query": "x", "queries": {"ja": "Q"}, "answers": {"ja": [{"text": "good"}]}},
    "lmqg/qg_jaquad": {"question": "Q", "sentence": "good", "answer": "x"},
    "lmqg/qag_jaquad": {"questions": ["Q", "x"], "paragraph": "good", "answers": ["y"]},
    JSONFILE: {"prompt": "Human: Q Assistant:", "chosen": " good", "rejected": " bad"},
}


@pytest.mark.parametrize("name", NAMED)
def test_deepspeed_chats_named_data_sets(name, dump, base, tmp_path, monkeypatch, capsys):
    """On rows written here in each set's layout, saved under the set's name."""
    monkeypatch.chdir(tmp_path)
    row, entry, eval_split = NAMED_ROWS[name], name, NAMED[name].eval_split
    if name == JSONFILE:
        (tmp_path / "data").mkdir()
        write_rows(tmp_path / "data/train.json", [row])
        (tmp_path / "data/eval.json").write_text(json.dumps([row, row]))
    else:
        splits = {"train": [row]} | ({eval_split: [row, row]} if eval_split else {})
        saved = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})
        saved.save_to_disk(entry := tmp_path / "saved" / name)
    decode = load_hf_tokenizer(base).decode
    assert decode(dump(entry, eval_fraction=1e-9)[0]["input_ids"]) == f"Human: Q\n\nAssistant: good{EOS}"
    assert f"1 to train on, {2 if eval_split else 0} held out" in capsys.readouterr().out
    if "bad" in json.dumps(row):
        assert decode(dump(entry, "reward")[0]["rejected"]["input_ids"]) == f"Human: Q\n\nAssistant: bad{EOS}"
