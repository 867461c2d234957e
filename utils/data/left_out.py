"""Warnings about columns of prose that no prompt holds, although the question may make no sense without them."""

import re
from shlex import quote
from typing import Any

from tercet.utils.data.cells import excerpt
from tercet.utils.data.columns import GENERATED, Layout, Use
from tercet.utils.data.conversation import Conversation, FieldError, UnusableError
from tercet.utils.data.layouts import read_row
from tercet.utils.data.survey import Column

FEWEST_WORDS = 4
FEWEST_WORDS_OF_A_TAG = 8  # where a few values come again and again, short ones are the names of things

# A column with one of these words in its name answers the prompt or judges an answer, so it belongs in no prompt.
_ANSWER_WORDS = re.compile(
    r"(answer|solution|response|completion|output|target|label|reasoning|rationale|explanation|justification|thought"
    r"|generation|prediction|rubric|critique|test|distractor)s?|truth|gold|golden|expected|ideal|chosen|rejected"
    r"|thinking|cot|proof|feedback|criteria|reward|verifier"
)
# A column whose name ends in one of these words says where a row is from, or what kind it is.
_METADATA_WORDS = re.compile(
    r"(id|source|url|link|file|path|name|title|author|tag|topic|subject|domain|type|keyword|reference)s?|origin"
    r"|dataset|license|licence|citation|category|categories|model|date|time|timestamp|meta|metadata"
)
_SCRIPTS_WITHOUT_SPACES = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def left_out_prose(layout: Layout, use: Use) -> dict[str, str]:
    """A warning for each such column, by its name."""
    if use != "prompts" and not layout.named("prompt", "prompt_format", "messages", "chosen", "candidates"):
        return {}  # plain texts are trained without any prompt
    warnings = {}
    for name in layout.unclaimed:
        column = layout.columns[name]
        if name.startswith(GENERATED) or _is_no_part_of_a_prompt(column.name):
            continue
        examples = [row[name] for row in column.sample_rows if _is_left_out_prose(row, name, layout)]
        if 2 * len(examples) >= len(column.sample_rows):
            warnings[name] = _warning(column, examples[0], layout)
    return warnings


def _warning(column: Column, example: Any, layout: Layout) -> str:
    if layout.prompt_format is not None:
        remedy = f"add {{{column.name}}} to --prompt_format"
    elif "context" in layout.roles:
        remedy = "join the prompt's columns with --prompt_format"
    else:
        remedy = f"add context={quote(column.name)} to --columns"
    return (
        f"the column {column.name!r} is left out of the prompts. It holds text such as {excerpt(example)}. "
        f"If the model needs it, {remedy}. If not, pass --ignore_columns {quote(column.name)}."
    )


def _is_no_part_of_a_prompt(name: str) -> bool:
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    return bool(words) and (any(map(_ANSWER_WORDS.fullmatch, words)) or bool(_METADATA_WORDS.fullmatch(words[-1])))


def _is_left_out_prose(row: dict[str, Any], name: str, layout: Layout) -> bool:
    texts = row[name] if isinstance(row[name], list) else [row[name]]
    if not all(isinstance(text, str) for text in texts):
        return False
    fewest = FEWEST_WORDS_OF_A_TAG if layout.columns[name].is_tag and layout.columns[name].has_spaces else FEWEST_WORDS
    if not any(_is_prose(text, fewest) for text in texts):
        return False
    try:
        return not _is_copy("\n".join(texts), read_row(row, layout))
    except (FieldError, UnusableError):  # which are reported when the row is read
        return False


def _is_prose(text: str, fewest_words: int) -> bool:
    """Whether a text is words, and not JSON, a formula or a date."""
    if re.match(r"""\s*(\{|\[\s*["'{\[])""", text):
        return False
    pieces = text.split()
    words = len(pieces) + len(_SCRIPTS_WITHOUT_SPACES.findall(text)) // 2
    return words >= fewest_words and 2 * sum(map(str.isalpha, text)) > sum(map(len, pieces))


def _is_copy(text: str, conversation: Conversation) -> bool:
    """Whether a text only repeats the prompt or an answer, or is the whole row in some template."""
    own = _words(text)
    asked = _words("\n".join(message["content"] for message in conversation.prompt))
    if own <= asked:
        return True
    answers = ["\n".join(message["content"] for message in answer) for answer in conversation.answers if answer]
    return any(text.strip() in answer or asked | _words(answer) <= own for answer in answers)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
