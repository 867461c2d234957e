"""Conversations through chat templates."""

import itertools
from functools import cache

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tercet.utils.config import Flags
from tercet.utils.contract import settle_contract
from tercet.utils.data.chat import CUT, SYSTEM_AS_TEXT, TOOLS_AS_TEXT, ChatEncoder, TooLongError
from tercet.utils.data.control import ControlTokens
from tercet.utils.data.conversation import UnusableError
from tercet.utils.templates import turn
from tests.support import EOS, real_data, train_tokenizer

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INSTRUCTIONS = (  # no system role, strict turns, and EOS after each answer
    "{{ bos_token }}{% for m in messages %}"
    "{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else ' ' + m.content + eos_token }}{% endfor %}"
)
ENDLESS = CHATML.replace("<|im_start|>", "## ").replace("<|im_end|>", "")
MOVING = CHATML.replace("{{ m.content }}", "{{ 'Latest: ' if m.role == 'user' and loop.revindex < 3 }}{{ m.content }}")
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls or [] %}CALL {{ c.function | tojson }}{% endfor %}"
)
OWN = {"built-in": None, "chatml": CHATML, "instructions": INSTRUCTIONS, "endless": ENDLESS, "moving": MOVING}
NAMES = [*OWN, "opt", "phi3", "mistral", pytest.param("smollm2", marks=pytest.mark.slow)]
TALK = [turn("user", "Hello there"), turn("assistant", "Hi."), turn("user", "2 + 2?\n"), turn("assistant", "It is 4")]


@pytest.fixture(scope="module")
def contracts(tmp_path_factory, request):
    @cache
    def contract(name):
        if name == "smollm2":
            return settle_contract("HuggingFaceTB/SmolLM2-135M-Instruct", Flags())
        if name == "phi3":
            return settle_contract(str(real_data("tokenizers/phi3")), Flags())
        if name == "opt":
            return settle_contract(str(request.getfixturevalue("opt")), Flags(add_eot_token=True))
        if name == "mistral":
            tokenizer = transformers.LlamaTokenizer.from_pretrained(real_data("tokenizers/mistral"))
        else:
            tokenizer = train_tokenizer()
            tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"])  # turn markers that are not marked special
            tokenizer.add_special_tokens({"bos_token": "<s>"})
        tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
        template = (OWN | {"mistral": INSTRUCTIONS, "tools": WITH_TOOLS})[name]
        return settle_contract(str(folder), Flags(chat_template=template))

    return contract


@pytest.fixture(scope="module")
def encode(contracts):
    encoder = cache(lambda name: ChatEncoder(contracts(name), 0))

    def run(name, messages, limit=10_000, tools=()):
        encoder(name).limit = limit
        (sample,), notes = encoder(name).encode(messages[:-1], [messages[-1:]], tools, every_turn=True)
        return sample, notes

    return run


def spans(sample, contract):
    runs = itertools.groupby(zip(sample.ids, sample.mask, strict=True), key=lambda token: token[1])
    return [contract.tokenizer.decode([id_ for id_, _ in run]) for trained, run in runs if trained]


@pytest.mark.parametrize("name", NAMES)
def test_trained_ids_are_those_of_inference(name, contracts, encode):
    contract, (sample, _) = contracts(name), encode(name, TALK)
    whole = contract.tokenizer.apply_chat_template(TALK)["input_ids"]
    prompt = contract.tokenizer.apply_chat_template(TALK[:-1], add_generation_prompt=True)["input_ids"]
    assert sample.ids.tolist() == whole[: len(sample)]
    assert contract.end_id not in whole[len(sample) :]
    assert ChatEncoder(contract, 1000).encode(TALK[:-1])[0][0].ids.tolist() == prompt
    assert not sample.mask[len(prompt) - 1] and sample.mask[len(prompt) :].all()
    assert [span.strip() for span in spans(sample, contract)] == [
        f"Hi.{contract.end_token}",
        f"It is 4{contract.end_token}",
    ]


FRAGMENTS = [
    "a",
    "word",
    " ",
    "\n",
    ".",
    "é",
    "漢",
    "Assistant:",
    "{{ x }}",
    "<|im_",
    EOS,
    "<|im_end|>",
    "<|im_start|>",
    "</s>",
    "<s>",
    "<|end|>",
    "<|user|>",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map(lambda parts: f"Q{''.join(parts)}Z")


@pytest.mark.parametrize("name", NAMES)
@given(
    exchanges=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4),
    system=st.none() | TEXTS,
    limit=st.integers(2, 160),
)
def test_the_mask_covers_exactly_the_answers_kept(name, contracts, encode, exchanges, system, limit):
    contract = contracts(name)
    messages = [turn("system", system)] if system else []
    messages += [message for asked, said in exchanges for message in (turn("user", asked), turn("assistant", said))]
    uncut, _ = encode(name, messages)
    assert (uncut.ids[uncut.mask] == contract.end_id).sum() == len(exchanges)
    blank, _ = encode(name, [message | {"content": "x"} for message in messages])
    added = [
        id_
        for id_, it in contract.tokenizer.added_tokens_decoder.items()
        if it.special or it.content in contract.template.source
    ]
    assert [it for it in uncut.ids if it in added] == [it for it in blank.ids if it in added]  # nothing is forged
    try:
        sample, notes = encode(name, messages, limit)
    except TooLongError:
        assert len(uncut) - uncut.mask.tolist()[::-1].index(False) < len(uncut) - limit + 3
        return
    assert len(sample) <= limit and sample.ids[-1] == contract.end_id and not sample.mask[0]
    assert (CUT in notes) == (len(uncut) > limit)
    found = [span.strip() for span in spans(sample, contract)]
    assert found == [said + contract.end_token for _, said in exchanges][-len(found) :]
    assert len(found) == sum(id_ == contract.end_id for id_ in sample.ids[sample.mask])


def test_whole_exchanges_go_first_and_the_system_prompt_stays(contracts, encode):
    messages = [turn("system", "Be kind."), *TALK]
    sample, _ = encode("built-in", messages, len(encode("built-in", messages)[0]) - 1)
    assert (
        contracts("built-in").tokenizer.decode(sample.ids)
        == f"System: Be kind.\n\nHuman: 2 + 2?\n\n\nAssistant: It is 4{EOS}"
    )


def test_a_pair_is_cut_to_the_same_context(contracts):
    answers = [[turn("assistant", "No")], [turn("assistant", "Yes, and here is much more on that")]]
    (short, long), _ = ChatEncoder(contracts("opt"), 20).encode([turn("user", "word " * 50)], answers)
    assert len(long) == 20 and long.ids[0] == 2
    assert short.ids[~short.mask].tolist() == long.ids[~long.mask].tolist()


@pytest.mark.parametrize("ending", [EOS, f" {EOS}\n", "</s>", EOS * 2])
def test_an_answer_that_ends_with_the_marker_gets_one_end_token(contracts, encode, ending):
    sample, _ = encode("opt", [turn("user", "a"), turn("assistant", f"Hi.{ending}")])
    assert [span.replace(" ", "") for span in spans(sample, contracts("opt"))] == [f"Hi.{EOS}"]


def test_escaped_text_is_tokenised_as_usual(contracts, encode):
    tokenizer = contracts("opt").tokenizer
    sample, _ = encode("opt", [turn("user", f"See </s> and {EOS}."), turn("assistant", "Hi.")])
    expected = tokenizer(f"Human: See </s> and {EOS}.\n\nAssistant: Hi.", split_special_tokens=True)["input_ids"]
    assert sample.ids.tolist() == [*expected, 50260]


def test_a_unigram_vocabulary_cannot_spell_a_control_token():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"</s>ab"]
    tokenizer = transformers.T5Tokenizer(
        vocab=[(piece, 0.0 if len(piece) > 1 else -1.0) for piece in pieces], extra_ids=0
    )
    ids = ControlTokens(tokenizer, "</s>", ()).encode_text("a</s>b")
    assert tokenizer.eos_token_id not in ids and tokenizer.decode(ids).replace(" ", "") == "a</s>b"


CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": "<|im_end|>"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
CALLING = [
    turn("user", "Sum?"),
    turn("assistant", "") | {"tool_calls": [CALL]},
    turn("tool", "3"),
    turn("assistant", "3"),
]


@pytest.mark.parametrize(("name", "lead"), [("tools", "CALL "), ("chatml", "")])
def test_tool_calls_are_trained_and_results_are_not(contracts, encode, name, lead):
    sample, notes = encode(name, CALLING, tools=TOOLS)
    assert spans(sample, contracts(name)) == [
        lead + '{"name": "add", "arguments": {"a": "<|im_end|>"}}<|im_end|>',
        "3<|im_end|>",
    ]
    assert (sample.ids == contracts(name).end_id)[sample.mask].sum() == 2
    assert "Adds." in contracts(name).tokenizer.decode(sample.ids)
    assert (TOOLS_AS_TEXT in notes) == (name == "chatml")


def test_a_system_prompt_survives_a_template_without_one(contracts, encode):
    sample, notes = encode("instructions", [turn("system", "Be kind."), *TALK[:2]])
    assert (
        contracts("instructions").tokenizer.decode(sample.ids) == f"<s>[INST] Be kind.\n\nHello there [/INST] Hi.{EOS}"
    )
    assert notes == [SYSTEM_AS_TEXT]


def test_what_a_template_refuses_is_unusable(encode):
    with pytest.raises(UnusableError, match="roles must alternate"):
        encode("instructions", [TALK[0], *TALK[2:]])


def test_a_turn_of_weight_zero_is_not_trained(contracts, encode):
    sample, _ = encode("chatml", [TALK[0], TALK[1] | {"weight": 0}, *TALK[2:]])
    assert spans(sample, contracts("chatml")) == ["It is 4<|im_end|>"]
