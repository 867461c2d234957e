"""Which column plays which role. That is settled once for a file, so a blank cell cannot change it."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tercet.utils.data.cells import is_truth, tidy_name
from tercet.utils.data.messages import as_transcript, ends_in_answer, holds_messages, holds_tools, is_conversation
from tercet.utils.data.survey import Column, Survey, is_inside
from tercet.utils.options.flags import DataFlags

Use = Literal["prompts", "answers", "pairs"]
"""What a stage takes from a row."""

# Each role's columns, the likeliest first.
NAMES = {
    "chosen": ("chosen", "chosen_messages", "preferred_output", "chosen_response", "response_chosen"),
    "rejected": ("rejected", "rejected_messages", "non_preferred_output", "rejected_response", "response_rejected"),
    "answers": ("answers", "responses", "completions"),
    "messages": ("messages", "conversations", "conversation", "contents"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input", "source", "responses_create_params"),
    "answer": ("answer", "completion", "output", "response", "solution", "target"),
    "text": ("text",),
    "system": ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "input": ("question", "query", "problem", "input"),
    "context": ("context", "contexts", "passage"),
    "history": ("history", "chat_history"),
    "choices": ("choices", "options"),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "rationale", "cot", "complex_cot", "chain_of_thought"),
    "tools": ("tools", "functions"),
    "chat_template_kwargs": ("chat_template_kwargs",),
    "media": ("image", "images", "audio", "audios", "video", "videos"),
    "scores": ("scores", "rewards", "ratings", "score", "reward", "rating"),
    "ranks": ("ranks", "rank"),
    "winner": ("better_response_id", "winner", "preference", "preferred", "better", "best", "choice", "label"),
    "label": ("label", "kto_tag", "correct", "is_correct", "desirable", "accepted", "keep", "train", "loss"),
    "skip": ("skip", "exclude", "ignore", "do_not_train"),
    "weight": ("weight", "loss_weight", "sample_weight"),
}
# What a `question` is about. Beside an instruction, a story or an article may as well be the answer.
QUESTION_CONTEXTS = ("background", "article", "document", "story", "paragraph", "scenario", "situation", "body")
# The answer of a row that has none under the names above.
FINAL_ANSWERS = (
    *("expected_answer", "final_answer", "correct_answer", "gold_answer", "golden_answer", "reference_answer"),
    *("ground_truth_answer", "gt_answer", "true_answer", "expected_response"),
)
ADDITIONS = (*NAMES["input"], *NAMES["context"], *QUESTION_CONTEXTS, *NAMES["choices"])
ANSWER_KEYS = ("answerkey", "answer_key", "answer_idx", "answer_index", "correct_answer", "label")  # beside choices
TOOL_COLUMNS = ("function", "available_tools", "tool_definitions")  # are the tools only if they hold schemas

GENERATED = "generated_"  # starts the columns that `tercet generate` adds, which are read in place of a row's own
GENERATED_ROLES = ("messages", "chosen", "rejected", "tools", "chat_template_kwargs", "stopped")

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")
_NUMBERED = re.compile(r"(?:response|answer|output|completion|conversation)(?:_?(\d+)|_([a-h]))")
_LETTERED = re.compile(r"(?:(?:option|choice|answer)_?|op)?([a-h])")
_MEASURES = {"scores": ("score", "reward", "rating", "winner_model"), "ranks": ("rank",)}


@dataclass
class Layout:
    columns: dict[str, Column]
    roles: dict[str, list[str]] = field(default_factory=dict)  # no row fills two of a role's, unless it takes several
    prompt_format: str | None = None
    mapped: Collection[str] = ()  # the roles that --columns gave
    lists_choices: bool = True  # False if the prompts already do
    index_base: int | None = None  # from --index_base
    unclaimed: Sequence[str] = ()  # the filled columns that have no role, and that --ignore_columns does not hide

    @property
    def unused(self) -> list[str]:
        used = {name for names in self.roles.values() for name in names}
        return [name for name in self.columns if name not in used]

    @property
    def rejects_beside_answer(self) -> bool:
        """Whether the file has rejected answers but no chosen ones, so that a row's own answer is the better one."""
        rejected = self.column("rejected")
        if rejected is None or "chosen" in self.roles or self.roles.keys().isdisjoint(("answer", "messages")):
            return False
        is_flag = rejected.numbers is not None and rejected.numbers <= {0, 1}
        return not is_flag

    def named(self, *roles: str) -> list[str]:
        return [name for role in roles for name in self.roles.get(role, ())]

    def column(self, role: str) -> Column | None:
        return self.columns[self.roles[role][0]] if role in self.roles else None

    def __str__(self) -> str:
        parts = [f"{role.replace('_', ' ')}: {self._listed(names)}" for role, names in self.roles.items()]
        return "; ".join([*parts, f"unused: {self._listed(self.unused) or 'none'}"])

    def _listed(self, names: Iterable[str]) -> str:
        return listed(self.columns[name].name for name in names)


def listed(names: Iterable[Any]) -> str:
    return ", ".join(repr(str(name)[:60]) for name in list(names)[:30])


def suffix(name: str) -> str:
    """Of a numbered answer: the 0 of response_0, or the b of answer_b. Of any other column, its name."""
    return found[1] or found[2] if (found := _NUMBERED.fullmatch(name)) else name


def format_columns(prompt_format: str | None) -> list[str]:
    return [name for name in PLACEHOLDER.findall(prompt_format or "") if name]


def _is_plain_text(value: Any) -> bool:
    """Whether a prompt takes a value as it stands, unlike a transcript or a table's cell that holds a list."""
    return isinstance(value, str) and not value.lstrip().startswith(("[", "{")) and as_transcript(value) is None


def new_survey(flags: DataFlags) -> Survey:
    own = [tidy_name(name) for role, name in flags.column_names.items() if role in ("prompt", "messages")]
    return Survey(ADDITIONS, [*NAMES["prompt"], *NAMES["messages"], *own])


class Casting:
    """Hands out the roles, the most telling first."""

    def __init__(self, survey: Survey, flags: DataFlags) -> None:
        self.survey, self.columns = survey, survey.columns
        mapped = {role: tidy_name(name) for role, name in flags.column_names.items() if tidy_name(name) in self.columns}
        self.layout = Layout(self.columns, {role: [name] for role, name in mapped.items()}, mapped=set(mapped))
        self.layout.index_base = flags.index_base
        self.roles = self.layout.roles
        formatted = list(dict.fromkeys(map(tidy_name, format_columns(flags.prompt_format))))
        if any(name in self.columns for name in formatted):
            self.layout.prompt_format = flags.prompt_format
            self.roles["prompt_format"] = [name for name in formatted if name in self.columns]
        taken = {*mapped.values(), *map(tidy_name, flags.ignore_columns), *(set(formatted) - set(NAMES["choices"]))}
        self.free = [name for name, column in self.columns.items() if column.filled and name not in taken]
        self.layout.lists_choices = set(formatted).isdisjoint(self.roles.get("choices", NAMES["choices"]))

    def settle(self) -> Layout:
        generated = {role: [GENERATED + role] for role in GENERATED_ROLES if GENERATED + role in self.free}
        answered = generated.get("messages") or generated.get("chosen")
        if answered and not self._flags_overrule(answered[0]):
            if "label" in self.roles:
                generated["label"] = self.roles["label"]
            return Layout(self.columns, generated)
        if self._named("answer") == [GENERATED + "text"]:
            self._take("stopped", [GENERATED + "stopped"])
        if "text" not in self.roles:
            self._several_answers()
            self._prompt()
            self._one_answer()
            self._take("text", unless=("prompt", "prompt_format", "messages", "chosen"))
            self._conversation_of_any_name()
            self._additions()
            for role in ("system", "tools", "chat_template_kwargs", "media"):
                self._take(role)
            self._take("tools", [name for name in self._free(TOOL_COLUMNS) if holds_tools(self.columns[name].first)])
            if self._named("prompt") == ["input"]:  # the Responses API's name for the system prompt
                self._take("system", ["instructions"])
        self._marks()
        self.layout.unclaimed = self.free
        return self.layout

    def _flags_overrule(self, generated: str) -> bool:
        """Whether the flags name an answer, or another prompt than the one in a column of `tercet generate`.

        Flags that only name the prompt which it answered leave its conversations in force.
        """
        if self._named("answer", "answers", "chosen", "rejected", "messages", "text"):
            return True
        for name in self._named("prompt", "prompt_format"):
            rows = [row for row in self.columns[name].sample_rows if generated in row and _is_plain_text(row[name])]
            if rows and not any(is_inside(row[name], row[generated]) for row in rows):
                return True
        return False

    def _several_answers(self) -> None:
        self._take("chosen", unless=("answer", "answers"))
        chosen_passed_over = bool(self._free(NAMES["chosen"]))  # then its rejected answer is passed over too
        self._take("rejected", unless=("answer", "answers") if chosen_passed_over else ("answers",))
        if not any(isinstance(self.columns[name].first, dict) for name in self._free(NAMES["answers"])):
            self._take("answers", unless=("answer", "chosen"))
        if {"chosen", "rejected"} <= set(self.layout.mapped):  # a winner column overrules them
            candidates = self.roles["chosen"] + self.roles["rejected"]
        elif self._named("chosen", "answers", "answer") or self._free((*NAMES["answer"], *NAMES["messages"])):
            candidates = []
        else:
            candidates = sorted(filter(_NUMBERED.fullmatch, self.free), key=lambda name: suffix(name).zfill(9))
        if len(candidates) > 1:
            self._take("winner")
            for role in _MEASURES:
                self._take_one_each(role, candidates)
            if self._named("winner", "scores", "ranks") or "chosen" not in self.roles:
                self.roles.pop("chosen", None), self.roles.pop("rejected", None)
                self._assign("candidates", candidates)

    def _take_one_each(self, role: str, candidates: list[str]) -> None:
        for measure in _MEASURES[role]:
            for form in ("{measure}_{suffix}", "{measure}{suffix}", "{name}_{measure}", "{measure}_{name}"):
                names = [form.format(measure=measure, suffix=suffix(name), name=name) for name in candidates]
                if not self._named("winner", "scores", "ranks") and len(self._free(names)) == len(names):
                    self._assign(role, names)

    def _prompt(self) -> None:
        if "prompt_format" in self.roles:
            return
        names = list(NAMES["prompt"])
        source = self.columns["source"] if "source" in self.free and "target" not in self.free else None
        if source and (source.is_tag or "text" in self.free):
            names.remove("source")
        if self._named("chosen", "answers", "candidates"):  # there, messages often hold the chosen answer too
            self._take("prompt", names[:2], unless=("messages",))
        talks = [it for it in self._free(NAMES["messages"]) if it != "contents" or self.columns[it].longest_list]
        self._take("messages", talks, unless=("prompt",))
        self._take("prompt", names, unless=("messages",))

    def _conversation_of_any_name(self) -> None:
        """If no name says where the prompt is, and only one column holds conversations, it is that one."""
        if self._named("prompt", "prompt_format", "messages", "chosen", "candidates", "text"):
            return
        conversations = [name for name in self.free if is_conversation(self.columns[name].first)]
        if len(conversations) == 1 and conversations[0] not in NAMES["history"]:
            self._assign("messages", conversations)

    def _one_answer(self) -> None:
        several = ("chosen", "answers", "candidates")
        names = self._free((*NAMES["answer"], *NAMES["answers"]))
        if "answer" in names:
            names = [it for it in names if self.columns[it].is_worked_beside(self.columns["answer"])] + names
        self._take("answer", names, unless=several)
        answer = self.layout.column("answer")
        lists_answers = answer and isinstance(answer.first, list) and not holds_messages(answer.first)
        if lists_answers and "target" not in self.roles["answer"]:
            self.roles["answers"] = self.roles.pop("answer")
        if "answers" in self.roles:
            self._take("scores")
            self._take("ranks", unless=("scores",))
            self._take("winner", unless=("scores", "ranks"))
            rated = [it for it in self.free if re.search("(^|_)(score|reward|rating)s?$", it)]
            if len(rated) == 1 and self.columns[rated[0]].longest_list:
                self._take("scores", rated, unless=("ranks", "winner"))

    def _additions(self) -> None:
        prompts = self._named("prompt", "messages")
        alpaca = "instruction" in prompts

        def news(role: str) -> list[str]:
            return [name for name in self._free(NAMES[role]) if alpaca or not self.survey.repeats(name, prompts)]

        if prompts:
            self._take("context", news("context"))
            if "input" not in self.roles:
                inputs = [it for it in news("input") if it == "input" or self.survey.beside(it, NAMES["prompt"][:2])]
                self._assign("input", [it for it in inputs if it == "input" or "messages" not in self.roles])
        if "question" in self._named("prompt", "input") and "context" not in self.layout.mapped:
            about = [name for name in self._free(QUESTION_CONTEXTS) if self.columns[name].holds_sentences]
            self._assign("context", [name for name in about if not self.survey.repeats(name, prompts)])
        if not prompts and "prompt_format" not in self.roles:
            return
        self._take("history")
        self._take("reasoning", unless=("chosen", "rejected", "answers", "candidates", "messages"))
        self._take("choices")
        lettered = {found[1]: name for name in self.free if (found := _LETTERED.fullmatch(name))}
        if "choices" not in self.roles and lettered.keys() >= {"a", "b"}:
            self._assign("choices", [lettered[letter] for letter in sorted(lettered)])
        if "choices" in self.roles:
            self._take("answer", ANSWER_KEYS, unless=("chosen", "answers", "candidates"))
            self.layout.lists_choices &= not self.survey.repeats(self.roles["choices"][0], prompts)
        self._final_answer()

    def _final_answer(self) -> None:
        conversations = self.layout.column("messages")
        if conversations and ends_in_answer(conversations.first):
            return
        columns = {name: self.columns[name] for name in self._free(FINAL_ANSWERS)}
        single = [name for name, column in columns.items() if column.is_flat and column.longest_list <= 1]
        self._take("answer", single, unless=("chosen", "answers", "candidates"))

    def _marks(self) -> None:
        def truths(role: str) -> list[str]:
            return [it for it in self._free(NAMES[role]) if any(map(is_truth, self.columns[it].values or ()))]

        if self._named("answer", "messages"):
            self._take("label", truths("label"), unless=("chosen", "answers", "candidates"))
        self._take("skip", truths("skip"))
        weights = [it for it in self._free(NAMES["weight"]) if (self.columns[it].numbers or {2}) <= {0, 1}]
        self._take("weight", weights)

    def _take(self, role: str, names: Sequence[str] | None = None, unless: Sequence[str] = ()) -> None:
        """Pass over a column that any row fills beside one that has this role, or one of the roles `unless`."""
        for name in () if role in self.layout.mapped else NAMES[role] if names is None else names:
            if name in self.free and not self.survey.beside(name, self._named(role, *unless)):
                self._assign(role, [name])

    def _assign(self, role: str, names: Sequence[str]) -> None:
        for name in names:
            self.roles.setdefault(role, []).append(name)
        self.free = [name for name in self.free if name not in names]

    def _named(self, *roles: str) -> list[str]:
        return self.layout.named(*roles)

    def _free(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.free]
