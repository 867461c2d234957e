"""Answers of several turns, with tools and environments."""

import itertools
import json
import sys
import textwrap
import time
from unittest.mock import patch

import numpy as np
import pytest
import transformers
from pytest import approx

from tercet.training.step3_rlhf_finetuning.answer_flags import AnswerFlags
from tercet.training.step3_rlhf_finetuning.tools.episodes import Episode
from tercet.training.step3_rlhf_finetuning.tools.toolbox import Toolbox
from tercet.training.step3_rlhf_finetuning.user_code import start
from tercet.utils.data.conversation import Conversation
from tercet.utils.data.records import Record
from tercet.utils.errors import StoppedError, UserError
from tercet.utils.generation.actor import Actor
from tercet.utils.generation.decoder import Decoder
from tercet.utils.generation.draw import Answer, Request
from tercet.utils.tokens.contract import settle_contract
from tercet.utils.tokens.templates import turn
from tests.support import (
    execute,
    metrics,
    on_ranks,
    read_rows,
    same_weights,
    stop_at,
    summary,
    tercet,
    words,
    write_rows,
)
from tests.training import tools

DOCSTRING = '    """Looks.\n\n    Args:\n        key: What.\n    """\n'
SHELF = {"tools": None, "reward_function": None, "environment": f"{tools.__file__}:Shelf"}


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return tools.make_caller(tmp_path_factory.mktemp("caller"))


@pytest.fixture
def run(caller, tmp_path):
    return lambda name="out", **flags: tercet("rlhf", output_dir=tmp_path / name, **caller | flags)


@pytest.fixture
def tool(tmp_path):
    def write(body, prefix="", before=""):
        head = f"import asyncio, sys, threading, time\n{before}\n{prefix}def look(key: str) -> str:\n"
        (tmp_path / "tool.py").write_text(head + DOCSTRING + textwrap.indent(textwrap.dedent(body), "    "))
        return f"{tmp_path / 'tool.py'}:look"

    return write


def rollouts(folder):
    return read_rows(folder / "rollouts.jsonl")


@pytest.mark.parametrize("algorithm", ["ppo", "dapo"])
@pytest.mark.slow
def test_only_sampled_ids_are_actions(run, caller, algorithm):
    folder = run(algorithm=algorithm, num_generations=4, critic_warmup_steps=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(caller["actor_model_name_or_path"])
    assert max(metrics(folder, "sampler_mismatch")) < 1e-5 and min(metrics(folder, "grad_norm")) > 0
    assert {len(row["turns"]) for row in rollouts(folder)} >= {1, 3} and min(metrics(folder, "tool_calls")) > 0.3
    for row in rollouts(folder):
        runs = itertools.groupby(zip(row["answer_ids"], row["actions"], strict=True), key=lambda token: token[1])
        given = [tokenizer.decode([id_ for id_, _ in ids]) for acted, ids in runs if not acted]
        results = [it["content"] for it in row["turns"] if it["role"] == "tool"]
        assert given == [f"\n\nHuman: Tool result: {result}\n\nAssistant:" for result in results]
        assert '"name": "look"' in tokenizer.decode(row["prompt_ids"]) and row["reward"] == ("BB" in results)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_calls_follow_the_sign_of_the_reward(run, sign):
    rewards = {"reward_weights": sign, "accuracy_reward": "asks_for_b"}  # a penalty would not be the default
    folder = run(max_steps=6, actor_learning_rate=5e-3, eval_fraction=0.3, eval_interval=0, **rewards)
    before, after = (summary(folder)[when]["avg_at_k"] for when in ("before", "after"))
    assert sign * (after - before) > 0.15


@pytest.mark.slow
def test_the_cache_is_kept_between_turns_and_rounds_give_the_same_answers(run):
    with patch.object(Decoder, "_prefill", autospec=True, side_effect=Decoder._prefill) as prefill:
        kept = run("kept", max_steps=1)
    later = [known for call in prefill.call_args_list for known in call.args[1].values() if known]
    assert len(later) == sum(turn["role"] == "tool" for row in rollouts(kept) for turn in row["turns"]) > 0
    with patch.object(Actor, "pauses", False):
        assert rollouts(run("rounds", max_steps=1)) == rollouts(kept)


@pytest.mark.slow
def test_a_slow_call_stalls_no_other_answer(run, tool):
    """The first call returns only once another answer has made its second."""
    before = "calls, seen, second = iter(range(99)), threading.local(), threading.Event()"
    body = """
        if next(calls) == 0:
            return f"waited {second.wait(20)}"
        if hasattr(seen, "first"):
            second.set()
        seen.first = True
        return key.upper() * 2
    """
    folder = run(tools=tool(body, before=before), max_steps=1, num_generations=8)
    assert "waited True" in [turn["content"] for row in rollouts(folder) for turn in row["turns"]]


@pytest.mark.slow
def test_an_environment_adds_to_the_prompt_and_gives_the_reward(run, caller):
    folder, tokenizer = run(**SHELF), transformers.AutoTokenizer.from_pretrained(caller["actor_model_name_or_path"])
    for row in rollouts(folder):
        wanted, results = row["columns"]["wanted"], [it["content"] for it in row["turns"] if it["role"] == "tool"]
        assert row["reward"] == row["reward/Shelf"] == results.count(tools.look(wanted))
        assert row["prompt"].endswith(" Now.") == (wanted == "a") and row["prompt"] in tokenizer.decode(
            row["prompt_ids"]
        )
    assert max(metrics(folder, "reward")) > 0


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_bits(run):
    with stop_at(1), pytest.raises(StoppedError):
        run("resumed", **SHELF)
    assert same_weights(run("resumed", **SHELF), run("unbroken", **SHELF))


@pytest.mark.slow
def test_two_ranks_give_one_ranks_run(run, caller, tmp_path):
    ways = {
        "plain": {},
        "shards": {"zero_stage": 3, "unpin_actor_parameters": True},
        "team": {"zero_stage": 3, "inference_tp_size": 2},
    }
    flags = SHELF | {"algorithm": "dapo", "num_generations": 3, "adam_epsilon": 1e-6}
    halved = caller | flags | {"per_device_generation_batch_size": 2}
    on_ranks(tmp_path, [words("rlhf", output_dir=tmp_path / name, **halved | way) for name, way in ways.items()])
    alone = run("alone", **flags)
    for folder in (tmp_path / name for name in ways):
        assert rollouts(folder) == rollouts(alone)
        assert metrics(folder, "grad_norm") == approx(metrics(alone, "grad_norm"), rel=1e-3)


class Played:
    """An episode whose turns are given."""

    def __init__(self, model, entry, limit=900, **flags):
        flags = AnswerFlags(data_path=("unread",), tools=(entry,), **flags)
        self.contract = settle_contract(str(model), flags)
        toolbox, record = Toolbox(flags, self.contract), Record("row 1", {}, Conversation([turn("user", "Hi")]))
        self.episode = Episode(toolbox, toolbox.desks([record])[0], record, Request(np.array([5, 6]), limit, 0))

    def says(self, text, ends=True):
        """The text that it then gets."""
        ids = np.array(self.contract.tokenizer.encode(text) + [self.contract.end_id] * ends)
        calling = self.episode.take(Answer(ids, np.zeros(len(ids), np.float32), stopped=True))
        self.ids = self.episode.follow(calling.result()) if calling else []
        return self.contract.tokenizer.decode(self.ids)


CALL = '{"name": "look", "arguments": {"key": "a"}}'


@pytest.mark.parametrize(
    ("body", "prefix", "call", "error"),
    [
        ("raise KeyError('gone')", "", CALL, "gone"),
        ("sys.exit(3)", "", CALL, "sys.exit(3)"),
        ("sys.exit(3)", "async ", CALL, "sys.exit(3)"),
        ("raise asyncio.CancelledError", "async ", CALL, "CancelledError"),
        ("next(iter(()))", "", CALL, "StopIteration"),
        ("time.sleep(60)", "", CALL, "No result within 0.3 seconds"),
        ("await asyncio.sleep(60)", "async ", CALL, "No result within 0.3 seconds"),
        ("return 1", "", CALL[:-1], "could not be read"),
        ("return 1", "", CALL.replace('"a"', '"\\ud800"'), "could not be read"),
        ("return 1", "", CALL.replace("look", "eval"), "There is no tool eval"),
        ("return 1", "", CALL.replace("key", "lock"), "unexpected keyword"),
    ],
)
def test_a_failure_is_a_result_that_the_model_sees(base, tool, body, prefix, call, error):
    played = Played(base, tool(body, prefix), tool_timeout=0.3)
    for count in (1, 2):
        assert error in played.says(call) and len(played.episode.use.errors) == played.episode.use.calls == count


def test_json_that_is_no_call_is_an_answer(base, tool):
    played = Played(base, tool("return 1"))
    assert played.says('{"name": "Alice", "age": 3}') == "" and played.episode.stopped


@pytest.mark.parametrize(("seconds", "reward"), [(0.4, 1), (5, None)])
def test_an_environment_outlives_a_call_that_timed_out(base, seconds, reward):
    flags = AnswerFlags(data_path=("unread",), environment=SHELF["environment"], tool_timeout=0.3)
    toolbox = Toolbox(flags, settle_contract(str(base), flags))
    (desk,) = toolbox.desks(rows := [Record("row 1", {"wanted": "a"}, Conversation())])
    look = desk.environment.look
    desk.environment.look = lambda key: time.sleep(seconds) or look(key)
    assert toolbox.call(desk, [json.loads(CALL)]).result()[0].failed
    assert start(toolbox.get_reward([desk.environment])).result() == [reward]
    assert (toolbox.desks(rows) == [desk]) == (reward is not None)


@pytest.mark.slow
def test_a_stop_during_a_slow_call_on_one_rank_saves_on_all(caller, tool, tmp_path):
    body = f"""
        if os.environ["RANK"] == "1" and os.path.exists({str(tmp_path / "out/metrics.jsonl")!r}):
            os.kill(os.getpid(), 15)
            time.sleep(25)
        return key
    """
    flags = caller | {"tools": tool(body, before="import os"), "num_gpus": 2, "output_dir": tmp_path / "out"}
    log = execute(sys.executable, "-m", "tercet.training.cli", *words("rlhf", **flags), status=128 + 15)
    assert "Stopped in A tool" in log and (tmp_path / "out/checkpoints/step-1").exists()


def test_a_result_stays_text_within_its_limit(base, tool):
    played = Played(base, tool("return '<|endoftext|>\\ud800' * 99"), max_tool_result_chars=30)
    assert played.says(CALL) == "\n\nHuman: Tool result: <|endoftext|>?<|endoftext|>?<| [cut]\n\nAssistant:"
    assert played.contract.end_id not in played.ids


def test_an_answer_that_runs_out_of_turns_or_room_has_not_stopped(base, tool):
    for flags in ({"max_turns": 1}, {"limit": 50}):
        played = Played(base, tool("return 'word ' * 20"), **flags)
        assert played.says(CALL) == "" and not played.episode.trajectory().stopped


def test_a_turn_that_a_stop_string_ended_is_closed_by_the_template(base, tool):
    played = Played(base, tool("return 1"))
    assert played.says(CALL, ends=False).startswith("<|endoftext|>\n\nHuman: Tool result: 1")


@pytest.mark.slow
def test_mistakes_are_named_before_weights_load(run, tmp_path):
    wordy = "class Wordy:\n    reset = get_reward = lambda self, **_: 'word ' * 999\n"
    (file := tmp_path / "bad.py").write_text("def look(key):\n    pass\nclass Bare:\n    pass\n" + wordy)
    cases = {
        "needs type hints": {"tools": f"{file}:look"},
        "no reset method": {"environment": f"{file}:Bare"},
        "with the environment's text": SHELF | {"environment": f"{file}:Wordy"},
        "same name": {"environment": SHELF["environment"]},
        "reset failed on .*line 1": SHELF | {"data_path": write_rows(tmp_path / "x.jsonl", [{"prompt": "a"}])},
    }
    for message, flags in cases.items():
        with pytest.raises(UserError, match=message):
            run(dry_run=True, **flags)


@pytest.mark.slow
def test_failing_calls_are_counted_and_named(run, tool, capsys):
    folder = run(tools=tool("raise ValueError"), max_steps=1)
    assert metrics(folder, "tool_errors") == metrics(folder, "tool_calls") != [0]
    assert "100% of tool calls fail" in capsys.readouterr().err
