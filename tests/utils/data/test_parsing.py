"""A sampled turn is split into reasoning and answer by what its chat template writes."""

import pytest

from tercet.utils.data.chat import ChatEncoder
from tercet.utils.data.conversation import Conversation
from tercet.utils.data.parsing import TurnParser
from tercet.utils.data.reasoning import find_channel, shows_reasoning
from tercet.utils.errors import UserError
from tercet.utils.options.flags import Flags
from tercet.utils.tokens.contract import settle_contract
from tercet.utils.tokens.templates import turn
from tests import real_templates
from tests.support import CHANNELS

REASONED = turn("assistant", "It is 41.") | {"reasoning_content": "Maybe 42."}


@pytest.fixture(scope="module")
def contract(tmp_path_factory):
    folder = real_templates.save_tokenizer(CHANNELS, ["<|done|>"], tmp_path_factory.mktemp("channels"))
    return settle_contract(folder, Flags())


@pytest.mark.parametrize(
    ("prompt_end", "text", "reasoning", "answer"),
    [
        ("", "notes<|body|>Hm.<|over|><|from|>reply<|body|>Yes.<|done|>", "Hm.", "Yes."),
        ("", "reply<|body|>Yes.<|done|>", "", "Yes."),
        ("", "notes<|body|>A<|over|><|from|>notes<|body|>B<|over|><|from|>reply<|body|>C", "A\n\nB", "C"),
        ("", "notes<|body|>So 4", "So 4", ""),
        ("", "notes<|body|>So 4<|over|><|from|>rep", "So 4", ""),
        ("", "not", "", ""),
        ("", "No header at all.<|done|>", "", "No header at all."),
        ("notes<|body|>", "So 4", "So 4", ""),
        ("notes<|body|>", "Hm.<|over|><|from|>reply<|body|>Yes.", "Hm.", "Yes."),
    ],
)
def test_a_channel_is_kept_apart_wherever_the_turn_starts_and_ends(contract, prompt_end, text, reasoning, answer):
    encode = contract.tokenizer.encode
    parsed = TurnParser(contract).parse(encode(text), encode(f"<|from|>{prompt_end}"))
    assert (parsed.reasoning, parsed.answer) == (reasoning, answer)
    assert parsed.message == turn("assistant", answer) | ({"reasoning_content": reasoning} if reasoning else {})
    assert parsed.in_opened_reasoning == (bool(prompt_end) and not answer)


def test_text_that_spells_a_marker_is_text(contract):
    encoder, spelt = ChatEncoder(contract, 1000), "a<|over|><|from|>reply<|body|>b"
    message = turn("assistant", spelt) | {"reasoning_content": spelt}
    (sample,) = encoder.encode(Conversation([turn("user", "Hi")]), [[message]]).samples
    assert TurnParser(contract).parse(sample.answer.tolist(), sample.prompt.tolist()).message == message


@pytest.mark.parametrize(
    ("prompt_end", "text", "reasoning", "answer"),
    [
        ("", "<think>\nHm.\n</think>\n\nYes.", "Hm.", "Yes."),
        ("", "<think>So 4", "So 4", ""),
        ("<think>\n", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("<think>\n", "So 4", "So 4", ""),
    ],
)
def test_think_tags_stay_in_the_content(base, prompt_end, text, reasoning, answer):
    contract = settle_contract(str(base), Flags())
    parsed = TurnParser(contract).parse(contract.tokenizer.encode(text), contract.tokenizer.encode(f"A:{prompt_end}"))
    assert (parsed.reasoning, parsed.answer, parsed.message) == (reasoning, answer, turn("assistant", text))
    assert parsed.in_opened_reasoning == (bool(prompt_end) and not answer)


def test_a_template_with_a_channel_shows_reasoning_and_a_plain_one_does_not(contract, base):
    assert shows_reasoning(contract, {}) and not shows_reasoning(settle_contract(str(base), Flags()), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        *((name, {}, True) for name in ("qwen3", "qwen3_5_think", "smollm3", "gptoss", "glm4moe", "olmo3_think")),
        *((name, {}, True) for name in ("deepseek_r1_distill", "deepseek_r1_distill_v2")),
        *((name, {}, False) for name in ("qwen2_5", "qwen3_instruct_2507", "llama3_1", "gemma3", "phi4")),
        *((name, {"enable_thinking": False}, False) for name in ("qwen3", "smollm3", "glm4moe")),
        *((name, {}, False) for name in ("gemma4", "gemma4_v10", "mistral_medium_3_5")),
        *((name, {"enable_thinking": True}, True) for name in ("gemma4", "gemma4_v10")),
        ("mistral_medium_3_5", {"reasoning_effort": "high"}, True),
        ("gptoss", {"reasoning_effort": "low"}, True),
    ],
)
def test_whether_a_published_template_shows_reasoning(tmp_path, name, settings, expected):
    assert shows_reasoning(real_templates.contract(name, tmp_path), settings) is expected


@pytest.mark.slow
def test_every_published_template_gives_back_what_step_1_trains(tmp_path):
    with_channel = set()
    for file in sorted(real_templates.folder().glob("*.jinja")):
        try:
            contract = None if file.stem.endswith("_training") else real_templates.contract(file.stem, tmp_path)
        except UserError:  # it takes no plain text
            contract = None
        if contract is None:
            continue
        (sample,) = ChatEncoder(contract, 10**6).encode(Conversation([turn("user", "6*7?")]), [[REASONED]]).samples
        parser, ids, prompt = TurnParser(contract), sample.answer.tolist(), sample.prompt.tolist()
        parsed = parser.parse(ids, prompt)
        assert (parsed.reasoning, parsed.answer) == ("Maybe 42.", "It is 41."), file.stem
        cut = parser.parse(ids[: ids.index(contract.tokenizer.encode("2")[0]) + 1], prompt)
        assert (cut.reasoning, cut.answer) == ("Maybe 42", ""), file.stem
        with_channel |= {file.stem} if find_channel(contract.template) else set()
    assert with_channel >= {"gptoss", "gemma4", "gemma4_v10", "mistral_medium_3_5"} and "qwen3" not in with_channel
