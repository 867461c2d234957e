"""Finding the result that a text states, and comparing two results. Nothing is picked out of the middle of a result."""

import math
import re
from dataclasses import replace
from decimal import Decimal
from typing import Any

LONGEST_RESULT = 200  # characters
MOST_DIGITS = 10_000

# Where a text states its result.
_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;]|\\[][(), ]|\\quad|\\text\{|\}|and|or|[a-z] ?=)*")
_BOX_WITHOUT_BRACES = re.compile(r"\\boxed (\w+)")
_ANSWER_TAGS = re.compile(r"<answer>((?:(?!<answer>).){1,1000}?)</answer>", re.DOTALL)
_ANSWER_IS = re.compile(r"\banswer(?:\**:| is\b:?)[*\s]*", re.IGNORECASE)
_DISPLAY_FORMULA = re.compile(r"\$\$.*?\$\$|\\\[.*?\\\]", re.DOTALL)
_SOMETHING_IS = re.compile(r"[^\d$\\\n.,]{0,100}\b(?:is|are|equals) (?P<result>.+)")

# What stands around a result, or is another way to write it.
_DELIMITERS = re.compile(r"\\?\$|(?<!\\)\\[][()]|^\*\*|\*\*$|[€£¥]")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox) ?\{([^{}]*)\}")
_SPACED_DIGITS = re.compile(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?")
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED_NUMBER = re.compile(
    r"(?<![\w.,])(?P<number>\d+(?:\.\d+)?)"
    rf"(?:[eE](?P<exponent>[-+]?\d{{1,3}})\b| ?(?P<text>\\text\{{ ?)?(?P<scale>{'|'.join(_SCALES)})\b(?(text)\}}))"
)
_MAY_BE_EULERS = re.compile(r"-?\d+e[-+]\d")  # 2e-1 is 0.2, or twice Euler's number less 1
_SHORT_UNITS = "(?:[cmk]?m|[mk]?g|m?[lL]|ft|in|yd|mi|lb|oz|hr|s)(?:/[a-z]+)?"
_UNIT = re.compile(
    rf"(?<=[\d}})]) (?:\([A-Za-z][A-Za-z /]+\)|[A-Za-z]{{3}}[A-Za-z /]*)$|(?<=\d) {_SHORT_UNITS}(?:\^\{{?[23]\}}?)?$|"
    r"(?<=[\w})]) ?\\(?:text|mathrm|mbox) ?\{[ ~]?[A-Za-z][A-Za-z /.]*\}(?:\^\{?[23]\}?)?$"
)
_IN_A_BASE = re.compile(r"(?P<digits>\d[\dA-F]*)_\{?(?P<base>\d+)\}?")
_MIXED_NUMBER = re.compile(r"^(-?)(\d+) (\d+)/(\d+)$")
_SPACING = re.compile(r"(?<!\\)\\[ ,;:]|~")
_ROOT = re.compile(r"√(?:\(([^()]*)\)|(\w+))")
_SYMBOLS = str.maketrans(
    {"\u2212": "-", "²": "^2", "³": "^3", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "π": r"\pi "}
)
_CHANGES_THE_VALUE = re.compile(
    r"\b(?:and|or|not|than|pi|sin|cos|tan|cot|log|exp|sqrt|squared|cubed|factorial|dozen|hundred|halves|thirds|"
    r"quarters|fourths|fifths|tenths)\b"
)

_WORD = r"(?<![\\\w])(?!(?:and|or)\b)[^\W\d_]{2,}"
_PROSE = re.compile(rf"{_WORD} {_WORD}\b|\w[,.] {_WORD} (?!and|or)|。")
_WORD_BEFORE_FORMULA = re.compile(rf"{_WORD}[,:]?\s+(?:\$|\\[(\[])")
_ONLY_WORDS = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]+)*")


def stated_result(text: str) -> str:
    """What follows "####" or "the answer is", or stands in the last box. Without such a mark, the whole text."""
    text = _as_latex(text)
    if marked := _marked_number(text) or _boxed(text) or _after_hashes(text):
        return marked
    if mentions := list(_ANSWER_IS.finditer(text)):
        rest = text[mentions[-1].end() :]
        display = _DISPLAY_FORMULA.match(rest)
        return display[0] if display else re.split(r"\.\s|\n", rest, maxsplit=1)[0]
    sentence = _SOMETHING_IS.fullmatch(text)
    return sentence["result"] if sentence else text


def is_result(stated: str) -> bool:
    """False for a worked solution that marks no result, since any of its numbers might be the one."""
    result = _without_unit(_bare(stated))
    if _ONLY_WORDS.fullmatch(result):
        return True
    is_prose = _WORD_BEFORE_FORMULA.search(stated) or _PROSE.search(_TEXT_COMMAND.sub("", result))
    return bool(result) and not is_prose


def as_words(result: str) -> str:
    """A result without the LaTeX and Markdown that only change its look."""
    return _bare(_TEXT_COMMAND.sub(r"\1", result))


def gives(answer: str, expected: str) -> bool:
    """Whether the text of an answer gives the expected result."""
    import math_verify

    answer, expected = _as_latex(answer), _as_latex(expected)
    stated = stated_result(answer)
    words, said = as_words(expected), as_words(stated)
    is_words = bool(_ONLY_WORDS.fullmatch(words))
    if said == words or (is_words and len(words) > 1 and said.casefold() == words.casefold()):
        return True
    # As a product of variables, "tea" would equal "eat".
    if is_words and (len(words) > 2 or words.casefold() == "no") and words != "infinity":
        return False
    if (wanted := _IN_A_BASE.fullmatch(words)) and (given := _IN_A_BASE.fullmatch(said)):
        return wanted.groups() == given.groups()
    marked_number = _marked_number(answer)
    if (not marked_number and _boxed(answer)) or (len(stated) < LONGEST_RESULT and _is_formula(stated)):
        found = _readings(stated)
    else:
        found = math_verify.parse(_in_plain_digits(_conclusion(marked_number or answer)))
    return any(math_verify.verify(reading, found, *_precision(reading)) for reading in _readings(expected))


def _as_latex(text: str) -> str:
    """The last passage in <answer> tags if there is one, with symbols and boxes in their usual LaTeX spelling."""
    text = next(reversed(_ANSWER_TAGS.findall(text)), text).strip().translate(_SYMBOLS)
    text = _ROOT.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    return _BOX_WITHOUT_BRACES.sub(r"\\boxed{\1}", text).replace(r"\varnothing", r"\emptyset")


def _is_formula(text: str) -> bool:
    """Whether it is one formula with a LaTeX command, of which a search would find only the first number."""
    return "\\" in _bare(text) and not re.search(_WORD + "|[=,]", _bare(text))


def _after_hashes(text: str) -> str:
    _, mark, rest = text.rstrip().rpartition("\n")[2].rpartition("####")
    return rest.strip() if mark else ""


def _marked_number(text: str) -> str:
    """What follows "####" on the last line, as in GSM8K. Before a word, that mark may start a Markdown heading."""
    rest = _after_hashes(text)
    return rest if re.match(r"[^a-zA-Z\d]*\d", rest) else ""


def _boxed(text: str) -> str:
    """The content of the last box. Boxes that stand side by side, as in "4 or 9", are one result."""
    open_braces: list[re.Match[str]] = []
    boxes: list[tuple[re.Match[str], re.Match[str]]] = []  # where each opens and closes
    for brace in _BRACES.finditer(text):
        if brace["box"] or brace[0] == "{":
            open_braces.append(brace)
        elif brace[0] == "}" and open_braces:
            opening = open_braces.pop()
            if opening["box"] and brace.start() > opening.end():  # an empty box only repeats the instruction
                boxes.append((opening, brace))
    first = len(boxes) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(text, boxes[first - 1][1].end(), boxes[first][0].start()):
        first -= 1
    contents = (text[opening.end() : closing.start()].strip() for opening, closing in boxes[first:])
    return ", ".join(dict.fromkeys(contents))


def _conclusion(text: str, characters: int = 1000) -> str:
    """The part of a long text in which math-verify looks for a result, since its search takes quadratic time."""
    if len(text := text.strip()) <= characters:
        return text
    if mentions := list(_ANSWER_IS.finditer(text)):
        return text[mentions[-1].start() :][:characters]
    end = text[-characters:]
    return end.partition("\n")[2] or end.partition(" ")[2]


def _bare(result: str) -> str:
    spaced = " ".join(_SPACING.sub(" ", result).split()).removesuffix(".")
    return _DELIMITERS.sub("", spaced).strip().removesuffix(".")


def _without_unit(result: str) -> str:
    unit = _UNIT.search(result)
    return result[: unit.start()] if unit and not _CHANGES_THE_VALUE.search(unit[0]) else result


def _in_plain_digits(text: str) -> str:
    """Write out numbers such as 1e-07 and 5 million, of which math-verify would read only the first part."""

    def written_out(found: re.Match[str]) -> str:
        exponent = _SCALES[found["scale"]] if found["scale"] else int(found["exponent"])
        return format(Decimal(found["number"]).scaleb(exponent).normalize(), "f")

    return _SCALED_NUMBER.sub(written_out, text)


def _readings(result: str) -> list[Any]:
    """What math-verify makes of a whole result, as LaTeX."""
    import math_verify

    bare = _bare(result)
    latex = _without_unit(_in_plain_digits(bare))
    if _SPACED_DIGITS.fullmatch(latex):  # as LaTeX, 1 200 would be a sum
        latex = latex.replace(" ", "")
    latex = _MIXED_NUMBER.sub(r"\1(\2+\3/\4)", latex)
    latex = re.sub(r"(?<![\\A-Za-z])pi\b", r"\\pi", latex)
    latex = re.sub(r"\d", lambda digit: str(int(digit[0])), latex)  # full-width digits, for instance
    # With its usual settings, math-verify settles for any number inside a formula that it cannot parse.
    # And it would take the last letters of 4ab or a+2d for a unit.
    usual = math_verify.LatexExtractionConfig()
    whole = replace(usual, normalization_config=replace(usual.normalization_config, units=False))
    settings = {"extraction_config": [whole], "extraction_mode": "first_match"}
    texts = [latex, bare] if _MAY_BE_EULERS.fullmatch(bare) else [latex]
    return [reading for text in texts for reading in math_verify.parse(rf"\boxed{{{text}}}", **settings)]


def _precision(expected: Any) -> tuple[int, int]:
    """How many decimals and digits to compare. At math-verify's usual 6 and 15, all tiny numbers would be equal."""
    import sympy

    powers = expected.atoms(sympy.Pow) if isinstance(expected, sympy.Expr) else None
    if powers is None or not expected.is_number or any(power.exp.has(sympy.Pow) for power in powers):
        return 6, 15  # a tower of powers would take for ever to work out
    size = abs(expected.evalf())
    leading_zeros = -math.floor(sympy.log(size, 10).evalf()) if size.is_Float and 0 < size < 1 else 0
    return max(6, leading_zeros + 2), min(15 + leading_zeros, MOST_DIGITS)
