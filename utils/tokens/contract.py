"""The token contract: which token ends an answer, which ids stop generation, and how turns become text.

It is settled once, saved with each model in `tercet.json`, and inherited by every later stage.
"""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from transformers import GenerationConfig

from tercet.utils.errors import UserError
from tercet.utils.files import read_json, read_text
from tercet.utils.log import warn
from tercet.utils.options.flags import Flags, Objective, is_jinja
from tercet.utils.options.stored import began_in_format_1
from tercet.utils.storage import hub
from tercet.utils.tokens import templates
from tercet.utils.tokens.templates import END_THINK, THINK, Template
from tercet.utils.tokens.tokenizer import Tokenizer, added_around, bare_config, find_file, load_hf_tokenizer, register

F = TypeVar("F", bound=Flags)

CARD = "tercet.json"
FORMAT_VERSION = 1
DEFAULT_EOT = "<|endoftext|>"

# Words in the names of special tokens that stand for media or frame a turn, whether or not this template uses them.
_RESERVED = {
    "image",
    "img",
    "video",
    "audio",
    "vision",
    "pad",
    "system",
    "user",
    "assistant",
    "im",
    "turn",
    "endoftext",
}


@dataclass(frozen=True)
class Contract:
    tokenizer: Tokenizer
    end_token: str
    stop_ids: tuple[int, ...]
    eot_token: str | None  # what --add_eot_token registered
    objective: Objective
    template: Template
    origin: str  # where the end token comes from, in words
    new_ids: tuple[int, ...]  # ids that the model has never seen
    media_ids: tuple[int, ...] = ()  # placeholders that its config names
    end_is_known: bool = True  # whether the model is known to stop on the end token; else its weights will tell

    @cached_property
    def end_id(self) -> int:
        return self.tokenizer.convert_tokens_to_ids(self.end_token)

    @property
    def is_a_chat_models_own(self) -> bool:
        """Whether the model came with a chat template and stops on its end token, as a base model does not."""
        return self.end_is_known and self.template.source != _built_in(self.tokenizer, self.objective, self.end_token)

    @cached_property
    def control_ids(self) -> frozenset[int]:
        """The tokens that text can never become. Any other added token, such as <answer>, is part of the text."""
        tokenizer = self.tokenizer
        named = {"<s>", "</s>", *(it for it in tokenizer.special_tokens_map.values() if isinstance(it, str))}

        def controls(token: Any) -> bool:
            if token.content in named or token.content in self.template.markers:
                return True
            reserved = not _RESERVED.isdisjoint(re.findall("[a-z]+", token.content.lower()))
            return token.special and token.content not in (THINK, END_THINK) and (reserved or self._frames(token))

        found = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if controls(token)}
        return frozenset({*found, *self.stop_ids, *self.media_ids})

    @cached_property
    def former_ends(self) -> list[str]:
        """What the model stopped on before it had this end token."""
        return self.tokenizer.convert_ids_to_tokens(list(self.stop_ids[1:2]))

    def decode(self, ids: Any) -> str:
        """An answer as text, without the id that stopped it."""
        ids = list(ids)
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        return self.tokenizer.decode([id_ for id_ in ids if id_ not in self.hidden_ids])

    @cached_property
    def hidden_ids(self) -> set[int]:
        """The control tokens that are left out of a decoded answer."""
        added = self.tokenizer.added_tokens_decoder
        frames = getattr(self.tokenizer, "lang_code_to_id", {}).values()  # mBART's
        return {id_ for id_ in self.control_ids if id_ in added and added[id_].special} | set(frames)

    def _frames(self, token: Any) -> bool:
        """Whether the template writes a token as structure. It may also name a tag in an instruction of its own."""
        return token.content in self.template.source and token.content not in self.template.quoted

    def handed_on(self, flags: F) -> F:
        """The flags for a model that brings no contract of its own, and is to take this end token."""
        return replace(flags, add_eot_token=bool(self.eot_token), eot_token=self.eot_token, chat_template=None)

    def for_plain_text(self) -> "Contract":
        return replace(
            self, objective="text", template=Template(self.tokenizer, _built_in(self.tokenizer, "text", self.end_token))
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "end_token": self.end_token,
            "end_id": self.end_id,
            "stop_ids": list(self.stop_ids),
            "eot_token": self.eot_token,
            "objective": self.objective,
            "chat_template": self.template.source,
        }

    def __str__(self) -> str:
        return f"end token {self.end_token} (id {self.end_id}), {self.origin}; stop ids {list(self.stop_ids)}"


def read_card(model: str) -> dict[str, Any]:
    """A model's `tercet.json`, or nothing if Tercet did not write the model."""
    path = find_file(model, CARD)
    card: dict[str, Any] = read_json(path) if path else {}
    if card.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{path} has format {card['format_version']}, which needs a newer Tercet.")
    return card


def settle_contract(
    model: str, flags: Flags, objective: Objective | None = None, in_format_1: bool = False
) -> Contract:
    """The contract that a model brings, or the one that the flags make for it."""
    saved = read_card(model).get("contract", {})
    objective = objective or saved.get("objective", "chat")
    tokenizer = load_hf_tokenizer(model, trust_remote_code=flags.trust_remote_code)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(f"The tokenizer of {model} is not backed by the tokenizers library, which Tercet needs.")
    known = len(tokenizer)
    eot_token = _eot_token(model, flags, saved)
    if eot_token is not None:
        register(tokenizer, eot_token)

    end_token = saved.get("end_token") or eot_token or tokenizer.eos_token
    if end_token is None:
        raise UserError(f"The tokenizer of {model} has no EOS token. Add --add_eot_token.")
    origin = f"inherited from {model}" if saved else "from --add_eot_token" if eot_token else "the tokenizer's EOS"
    own_stops = [it for it in (tokenizer.eos_token_id, *_own_stop_ids(model, tokenizer)) if it is not None]
    source = _chat_template(tokenizer, flags) if objective == "chat" else None
    if source is None:
        source = _built_in(tokenizer, objective, end_token)
    elif saved.get("objective") == "chat":
        if flags.chat_template and not saved["chat_template"].endswith(source):
            raise UserError(f"{model} was trained with another chat template. Drop --chat_template to inherit it.")
        source = saved["chat_template"] if flags.chat_template else source
    else:
        # A stored run keeps the end token that it began with, and format 1 chose that without looking at the stops.
        stops = () if in_format_1 or began_in_format_1(flags) else tokenizer.convert_ids_to_tokens(own_stops)
        if (own := Template(tokenizer, source).end_of_turn(stops)) is None:
            source = templates.with_end_token(source, end_token)
        elif own != end_token:
            unused = f", kept instead of {eot_token}" if eot_token else ""
            end_token, origin = own, f"the chat template's own{unused}"
    if objective == "chat":
        if tokenizer.eos_token not in (None, end_token) and "eos_token" in source:  # an export's EOS is the end token
            source = templates.with_fixed_eos(source, tokenizer.eos_token)
        tokenizer.chat_template = source

    end_id = tokenizer.convert_tokens_to_ids(end_token)
    return Contract(
        tokenizer=tokenizer,
        end_token=end_token,
        stop_ids=tuple(dict.fromkeys([end_id, *saved.get("stop_ids", ()), *own_stops])),
        eot_token=eot_token,
        objective=objective,
        template=Template(tokenizer, source),
        origin=origin,
        # DeepSpeed-Chat trains an added token's row but does not save the token, so there its row is not new.
        new_ids=() if bare_config(model) else tuple(range(known, len(tokenizer))),
        media_ids=_media_ids(model),
        end_is_known=bool(saved or end_id in own_stops or bare_config(model)),
    )


def _eot_token(model: str, flags: Flags, saved: dict[str, Any]) -> str | None:
    if not saved:
        if flags.add_eot_token:
            return DEFAULT_EOT if flags.eot_token is None else flags.eot_token
        if flags.eot_token is not None:
            warn("--eot_token is unused without --add_eot_token.")
        return None
    asked = flags.eot_token or (flags.add_eot_token and (saved["eot_token"] or DEFAULT_EOT))
    if asked and asked not in (saved["eot_token"], saved["end_token"]):
        flag = "--eot_token" if flags.eot_token else "--add_eot_token"
        raise UserError(
            f"{flag} asks for {asked}, but {model} was trained to end with {saved['end_token']}. "
            f"Drop {flag} to inherit that token."
        )
    return saved["eot_token"]


def _built_in(tokenizer: Tokenizer, objective: Objective, end_token: str) -> str:
    start = "".join(tokenizer.convert_ids_to_tokens(added_around(tokenizer)[0]))
    return templates.built_in(objective == "chat", start, end_token)


def _chat_template(tokenizer: Tokenizer, flags: Flags) -> str | None:
    if flags.chat_template is None:
        return tokenizer.get_chat_template() if tokenizer.chat_template else None
    return flags.chat_template if is_jinja(flags.chat_template) else read_text(Path(flags.chat_template))


def _own_stop_ids(model: str, tokenizer: Tokenizer) -> list[int]:
    """The special tokens on which the model's generation config stops."""
    try:
        stops = GenerationConfig.from_pretrained(hub.folder_of(model)).eos_token_id
    except OSError:
        return []
    return [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop in tokenizer.added_tokens_decoder]


def _media_ids(model: str) -> tuple[int, ...]:
    config = read_json(file) if (file := find_file(model, "config.json")) else {}
    named = (value for name, value in config.items() if re.search("(image|video|audio|vision).*token_(id|index)", name))
    return tuple(value for value in named if isinstance(value, int))


def shares_tokens(actor: Contract, other: Contract) -> bool:
    """Whether each of the actor's ids means the same to the other model, which may have more, such as a pad token."""
    same_end = actor.end_token == other.end_token
    return same_end and actor.tokenizer.get_vocab().items() <= other.tokenizer.get_vocab().items()
