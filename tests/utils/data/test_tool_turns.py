"""Tool calls and results, however a file splits and orders them."""

import json

import pytest

from tercet.utils import load_hf_tokenizer
from tercet.utils.data.conversation import UnusableError
from tercet.utils.data.messages import as_messages
from tercet.utils.tokens.templates import turn
from tests.support import EOS, write_rows

ASKED, SAID, DONE = turn("user", "Oslo and Lima?"), turn("assistant", "I will look."), turn("assistant", "Done.")


def function(city, name="weather"):
    return {"name": name, "arguments": {"city": city}}


def call(city, name="weather", **identity):
    return identity | {"type": "function", "function": function(city, name)}


def calling(*calls, text=""):
    return turn("assistant", text) | {"tool_calls": list(calls)}


def result(text, **labels):
    return turn("tool", text) | labels


@pytest.mark.parametrize(
    "pieces",
    [
        [SAID, turn("tool_call", json.dumps(function("Oslo"))), turn("tool_call", function("Lima"))],
        [SAID, {"from": "function_call", "value": json.dumps([function("Oslo"), function("Lima")])}],
        [SAID, calling(call("Oslo")), calling(call("Lima"))],
        [calling(call("Oslo"), text=SAID["content"]), turn("assistant", None) | {"function_call": function("Lima")}],
    ],
)
def test_the_pieces_of_a_turn_are_joined(pieces):
    whole = calling(call("Oslo"), call("Lima"), text=SAID["content"])
    assert as_messages([ASKED, *pieces], "messages") == [ASKED, whole]


@pytest.mark.parametrize(
    "messages",
    [
        [calling(call("Oslo")), result("cold"), calling(call("Lima")), result("warm"), DONE],
        [SAID, DONE],
        [calling(call("Oslo")), DONE],
        [SAID | {"weight": 0}, calling(call("Oslo")) | {"weight": 1}],
    ],
)
def test_separate_turns_stay_apart(messages):
    assert as_messages([ASKED, *messages], "messages") == [ASKED, *messages]


def test_a_split_turn_is_trained_with_one_end_token(dump, base, tmp_path):
    calls = [turn("tool_call", json.dumps(function(city))) for city in ("Oslo", "Lima")]
    messages = [ASKED, SAID, *calls, turn("tool_response", "cold"), turn("tool_response", "warm"), DONE]
    (row,) = dump(write_rows(tmp_path / "rows.jsonl", [{"messages": messages}]))
    ids = [id_ for id_, trained in zip(row["input_ids"], row["loss_mask"], strict=True) if trained]
    first, second, rest = load_hf_tokenizer(base).decode(ids).split(EOS)
    assert first.strip().splitlines() == [SAID["content"], *(it["content"] for it in calls)]
    assert (second.strip(), rest) == ("Done.", "")


BY_ID = calling(call("Oslo", id="1"), call("Lima", id="2"))


@pytest.mark.parametrize(
    "messages",
    [
        [BY_ID, result("warm", tool_call_id="2"), result("cold", tool_call_id="1")],
        [BY_ID, result("warm", tool_call_id="2", name="weather"), result("cold", name="weather")],
        [BY_ID, result("cold", tool_call_id="x"), result("warm", tool_call_id="y")],
        [BY_ID, result("cold"), result("warm")],
        [
            BY_ID,
            turn(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "2", "content": "warm"},
                    {"type": "tool_result", "tool_use_id": "1", "content": "cold"},
                ],
            ),
        ],
        [
            calling(call("Oslo", "north"), call("Lima", "south")),
            result("warm", name="south"),
            result("cold", name="north"),
        ],
        [
            calling(call("Oslo", id="1"), call("Lima", id="1")),
            result("cold", tool_call_id="1"),
            result("warm", tool_call_id="1"),
        ],
        [
            turn("tool_call", function("Oslo")) | {"call_id": "1"},
            turn("tool_call", function("Lima")) | {"call_id": "2"},
            result("warm", call_id="2"),
            result("cold", call_id="1"),
        ],
    ],
)
def test_results_follow_the_order_of_their_calls(messages):
    _, _, *results, last = as_messages([ASKED, *messages, DONE], "messages")
    assert [it["content"] for it in results] == ["cold", "warm"] and last == DONE


def test_a_result_never_moves_up_to_a_call_that_has_none():
    with pytest.raises(UnusableError, match="a tool call that has no result"):
        as_messages([ASKED, BY_ID, result("warm", tool_call_id="2"), DONE], "messages")
