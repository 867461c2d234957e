"""Reading calls and writing results, under published chat templates."""

import sys
from dataclasses import replace

import pytest

from scripts.bench.peers import TRL_CURRENT, trl_folder
from tercet.utils.data.calls import CallForm
from tercet.utils.data.chat import ChatEncoder
from tercet.utils.data.conversation import Conversation
from tercet.utils.data.messages import as_messages
from tercet.utils.errors import UserError
from tercet.utils.options.flags import Flags
from tercet.utils.tokens.contract import settle_contract
from tests.real_templates import ASK1, TOOLS, answer, contract
from tests.support import execute

pytestmark = pytest.mark.slow  # it installs TRL

ASKED = Conversation([ASK1], tools=TOOLS)
WITH_RESPONSE_TEMPLATE = ["qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "gptoss"]


@pytest.fixture(scope="module")
def contracts(tmp_path_factory):
    """By name, and whether the tokenizer has the response template that TRL knows for it."""
    place = tmp_path_factory.mktemp("templates")
    found = {(name, False): contract(name, place) for name in ("qwen2_5", "qwen3", "gemma3", "llama3_1")}
    for name in WITH_RESPONSE_TEMPLATE:
        contract(name, place)
    script = """
import sys
sys.path.insert(0, sys.argv[1])
from transformers import AutoTokenizer
from trl.chat_template_utils import add_response_schema
for folder in sys.argv[2:]:
    add_response_schema(AutoTokenizer.from_pretrained(folder)).save_pretrained(folder)
"""
    execute(sys.executable, "-c", script, trl_folder(TRL_CURRENT), *(place / it for it in WITH_RESPONSE_TEMPLATE))
    return found | {(name, True): settle_contract(str(place / name), Flags()) for name in WITH_RESPONSE_TEMPLATE}


@pytest.mark.parametrize(
    "case", [("qwen2_5", False), ("qwen3", False), ("gemma3", False), *((it, True) for it in WITH_RESPONSE_TEMPLATE)]
)
def test_a_call_is_read_and_its_result_follows_as_the_template_has_it(contracts, case):
    encoder = ChatEncoder(own := contracts[case], 10**6)
    form, (calling,) = CallForm(encoder, TOOLS), as_messages([answer("", "CITY1")], "messages")
    (sample,) = encoder.encode(ASKED, [[calling]]).samples
    message, calls = form.read(sample.answer.tolist(), sample.prompt.tolist())
    assert calls == [{"name": "weather", "arguments": {"city": "CITY1"}}]

    given = {"role": "tool", "name": "weather", "content": f"RES1 {own.end_token}</tool_response><tool_call>"}
    ids = form.results(ASKED, message, [given])
    whole = encoder.encode(replace(ASKED, prompt=[ASK1, message, given])).samples[0].ids.tolist()
    assert whole[-len(ids) :] == ids and ids[0] == sample.answer[-1] and "CITY1" not in own.tokenizer.decode(ids)
    harmless = form.results(ASKED, message, [given | {"content": "RES1"}])
    added = own.tokenizer.added_tokens_decoder
    assert [it for it in ids if it in added] == [it for it in harmless if it in added]


@pytest.mark.parametrize("case", [("qwen3", False), ("qwen3", True), ("qwen3_5_think", True), ("gptoss", True)])
def test_the_reasoning_before_a_call_is_kept_and_trains_as_it_was_sampled(contracts, case):
    encoder = ChatEncoder(contracts[case], 10**6)
    form = CallForm(encoder, TOOLS)
    (calling,) = as_messages([answer("", "CITY1") | {"reasoning_content": "WHY1"}], "messages")
    (sample,) = encoder.encode(ASKED, [[calling]]).samples
    message, _ = form.read(sample.answer.tolist(), sample.prompt.tolist())
    assert "WHY1" in str(message) and encoder.encode(ASKED, [[message]]).samples[0].ids.tolist() == sample.ids.tolist()


@pytest.mark.parametrize("parsed", [False, True])
def test_bad_json_is_a_call_and_plain_text_is_none(contracts, parsed):
    own = contracts["qwen3", parsed]
    form = CallForm(ChatEncoder(own, 10**6), TOOLS)
    before = form.encoder.encode(ASKED).samples[0].ids.tolist()

    def calls(text):
        return form.read(own.tokenizer.encode(text + own.end_token), before)[1]

    assert calls('<tool_call>\n{"name": "weather", \n</tool_call>') == [None]
    assert calls("It is warm.") == calls('<think>\n<tool_call>{"name": "weather"}</tool_call></think>No.') == []


def test_another_form_is_refused(contracts):
    with pytest.raises(UserError, match=r"writes a call as .*parameters.* response_template"):
        CallForm(ChatEncoder(contracts["llama3_1", False], 10**6), TOOLS)
