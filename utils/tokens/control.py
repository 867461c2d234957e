"""Text stays text: a control token's spelling in a message never becomes that token.

Messages are escaped before the template sees them, so after rendering, every intact spelling is the template's.
A text with no escapes goes to the tokenizer as it is. Otherwise the template's tokens get unguessable aliases,
the escapes are undone, and a copy of the tokenizer that knows only the aliases encodes the result.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

from tercet.utils.tokens.templates import END_THINK, THINK
from tercet.utils.tokens.tokenizer import Tokenizer

REMEMBERED_STRETCHES = 256
_TOOL_TAG = re.compile(r"[<\[]\W*tool.*[>\]]", re.IGNORECASE)


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, end_token: str, ids: Collection[int]) -> None:
        """`ids` are the control tokens. A tool's result cannot become the tags around calls and results either."""
        self._end = end_token
        self._known: dict[str, list[int]] = {}
        added = tokenizer.added_tokens_decoder
        self._tokens = {id_: token for id_, token in added.items() if id_ in ids or _TOOL_TAG.fullmatch(token.content)}
        self._ids = {token.content: id_ for id_, token in self._tokens.items()}
        self._spellings = _any_of(self._ids)
        self._in_text = _any_of(spelling for spelling, id_ in self._ids.items() if id_ in ids)
        self._secret = "z" + secrets.token_hex(12)  # letters and digits survive a template's filters
        self._veil = "y" + secrets.token_hex(12)
        self._unknown = tokenizer.unk_token_id
        self._backend = Backend.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()

    def escape(self, value: Any, is_result: bool = False) -> Any:
        """Break every control spelling in a string, or anywhere inside lists and objects."""
        if isinstance(value, str):
            spellings = self._spellings if is_result else self._in_text
            while spellings.search(value):  # spellings may overlap
                value, before = spellings.sub(self._broken, value), value
                if value == before:
                    break
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def hide_think_tags(self, text: str) -> str:
        """A template would cut a message at them. They still become the tokens that they are at inference."""
        for tag in (THINK, END_THINK):
            text = text.replace(tag, tag[0] + self._veil + tag[1:])
        return text

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids for rendered texts, in which escaped spellings are ordinary text.

        A conversation is encoded again and again: as prefixes, cut shorter, with another answer. No token reaches
        across an end token, so the stretches between those are encoded once, each with the end tokens around it.
        """
        if len(self._known) > REMEMBERED_STRETCHES:
            self._known.clear()
        split = [self._stretches(text.replace(self._veil, "")) for text in texts]
        new = list({stretch for stretches in split for stretch in stretches} - self._known.keys())
        if any(self._secret in stretch for stretch in new):
            self._known |= {stretch: self._encode_escaped(stretch) for stretch in new}
        elif new:
            encodings = self._backend.encode_batch_fast(new, add_special_tokens=False)
            self._known |= {stretch: encoding.ids for stretch, encoding in zip(new, encodings, strict=True)}
        return [
            list(chain(self._known[first], *(self._known[stretch][1:] for stretch in later))) for first, *later in split
        ]

    def encode_text(self, text: str) -> list[int]:
        """Ids for a user's text alone."""
        return self.encode([self.escape(text)])[0]

    def encode_continuation(self, text: str) -> list[int]:
        """Ids for rendered text that follows a line break, with no token across that."""
        return self.encode([self._end + text])[0][1:]

    def _stretches(self, text: str) -> list[str]:
        parts = text.split(self._end)
        return [self._end * (at > 0) + part + self._end * (at < len(parts) - 1) for at, part in enumerate(parts)]

    def _broken(self, match: re.Match[str]) -> str:
        return match[0][0] + self._secret + match[0][1:] if len(match[0]) > 1 else match[0]

    def _alias(self, id_: int) -> str:
        return f"<{self._secret[::-1]}{id_}>"

    def _encode_escaped(self, text: str) -> list[int]:
        backend, originals = self._aliased
        text = self._spellings.sub(lambda match: self._alias(self._ids[match[0]]), text).replace(self._secret, "")
        encoding = backend.encode(text, add_special_tokens=False)
        ids = []
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            spelt_out = id_ in self._tokens and (id_ != self._unknown or self._tokens[id_].content in text[start:end])
            if spelt_out:  # a Unigram vocabulary also holds control tokens as ordinary pieces
                pieces = backend.encode_batch(list(self._tokens[id_].content), add_special_tokens=False)
                ids += [piece for character in pieces for piece in character.ids]
            else:
                ids.append(originals.get(id_, id_))
        return ids

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        description = json.loads(self._backend.to_str())
        for added in description["added_tokens"]:
            added["special"] = added["id"] in self._tokens
            added["normalized"] &= not added["special"]
        backend = Backend.from_str(json.dumps(description))
        backend.encode_special_tokens = True  # despite its name: treat them as text
        backend.add_tokens(
            [
                AddedToken(self._alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
                for id_, token in self._tokens.items()
            ]
        )
        vocabulary = backend.get_vocab()
        return backend, {vocabulary[self._alias(id_)]: id_ for id_ in self._tokens}


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
