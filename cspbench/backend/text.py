"""Text to tokens and back, without loss.

T5's vocabulary lacks `<`, braces and many letters, and its tokenizer merges white space. New
tokens could be learned only while the backbone trains, so such characters are spelled with tokens
that it has, in inputs and targets alike.
"""

import re
from collections.abc import Sequence
from functools import cache, lru_cache
from hashlib import sha256
from typing import cast

from transformers import PreTrainedTokenizerBase

WORD_START = "▁"
LESS_THAN = "«"
ESCAPE = "•"
"""Stands on both sides of a character's code point."""

_ESCAPED = re.compile(rf"{ESCAPE}(\d{{1,7}}){ESCAPE}")
_STRING = re.compile(r"""'[^']*'|"[^"]*\"""")
_MERGED_SPACE = re.compile(r"(?<= ) |[^\S ]")


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._spell = cache(self._spelling)
        self.source = lru_cache(2**17)(self._source)
        self.target = lru_cache(2**17)(self._target)
        self.size = len(tokenizer)
        self.identity = sha256(tokenizer.backend_tokenizer.to_str().encode()).hexdigest()
        # Called directly, since transformers' wrapper costs as much as the work.
        self._rust = tokenizer.backend_tokenizer
        self._rust.no_truncation()
        self._rust.no_padding()

    def _source(self, text: str) -> list[int]:
        return self._tokens(self.spell(text))

    def _target(self, sql: str) -> list[int]:
        # White space has meaning inside a string, and nowhere else.
        return self._tokens(_STRING.sub(_escape_white_space, self.spell(sql)))

    def spell(self, text: str) -> str:
        """The text in characters that T5 has."""
        return "".join(map(self._spell, text))

    def piece(self, token: int) -> str:
        """A token's spelled text, with a space in front if it starts a word."""
        return str(self._tokenizer.convert_ids_to_tokens(token)).replace(WORD_START, " ")

    def token(self, piece: str) -> int | None:
        """The token that has exactly this spelled text, if there is one."""
        token = self._tokenizer.convert_tokens_to_ids(piece.replace(" ", WORD_START))
        return None if token in self._tokenizer.all_special_ids else cast(int, token)

    def decode(self, tokens: Sequence[int]) -> str:
        text = self._text([token for token in tokens if token < self.size])
        return _ESCAPED.sub(_unescape, text.replace(LESS_THAN, "<")).strip()

    def _spelling(self, character: str) -> str:
        if character == "<":
            return LESS_THAN
        if character.isspace():
            return character
        if character in (LESS_THAN, ESCAPE) or not character.isprintable():
            return _escape(character)
        probe = f"a{character}a"
        return character if self._text(self._tokens(probe)) == probe else _escape(character)

    def _tokens(self, text: str) -> list[int]:
        tokens: list[int] = self._rust.encode(" ".join(text.split())).ids
        return tokens

    def _text(self, tokens: list[int]) -> str:
        # The usual clean-up would delete the space in a value such as 'Louisville , Kentucky'.
        return str(
            self._tokenizer.decode(
                tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )


def _escape(character: str) -> str:
    return f"{ESCAPE}{ord(character)}{ESCAPE}"


def _escape_white_space(string: re.Match[str]) -> str:
    return _MERGED_SPACE.sub(lambda space: _escape(space[0]), string[0])


def _unescape(escaped: re.Match[str]) -> str:
    code = int(escaped[1])
    is_character = 0 < code <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF
    return chr(code) if is_character else escaped[0]
