"""Converts between tokens and a text that grows piece by piece.

A tokenizer treats each call as a whole text. It may put a space before what it encodes, and it
decodes a run of byte tokens as one, so that a later byte can change what an earlier one meant.
"""

import codecs
import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells a printable byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte
    for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


def encode_continuation(tokenizer: Tokenizer, text: str) -> list[int]:
    """The tokens of `text` in the middle of a longer one: no first token, and no added space."""
    for lead in ("0", "a", "."):  # Any will do that does not merge with the text.
        before, whole = (
            tokenizer.encode(part, add_special_tokens=False).ids for part in (lead, lead + text)
        )
        if whole[: len(before)] == before:
            return list(whole[len(before) :])
    return list(tokenizer.encode(text, add_special_tokens=False).ids)


def special_ids(tokenizer: Tokenizer) -> set[int]:
    return {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}


class Decoder:
    """Gives each character once, when its last byte arrives. Special tokens have no text."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._added_ids = set(tokenizer.get_added_tokens_decoder())
        self._special_ids = special_ids(tokenizer)
        self._steps = _decoding_steps(json.loads(tokenizer.to_str())["decoder"])
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous = "a"  # Decoders treat the first token of a text differently.

    @property
    def is_within_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def restart(self, context: Iterable[int]) -> None:
        """Goes on after these tokens, with any character that they leave unfinished."""
        self._utf8.reset()
        for token_id in context:
            self.step(token_id)

    def step(self, token_id: int) -> str:
        return self._utf8.decode(self._bytes_of(token_id), final=token_id in self._stop_ids)

    def finish(self) -> str:
        """U+FFFD, if a character is unfinished."""
        return self._utf8.decode(b"", final=True)

    def _bytes_of(self, token_id: int) -> bytes:
        token: str | None = self._tokenizer.id_to_token(token_id)
        if token is None or token_id in self._special_ids:  # A vocabulary may be padded.
            return b""
        if "ByteLevel" in self._steps:
            if token_id in self._added_ids or not _BYTE_OF_LETTER.keys() >= set(token):
                return token.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if "ByteFallback" in self._steps and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        previous, self._previous = self._previous, token
        if (decoder := self._tokenizer.decoder) is None:
            return f" {token}".encode()
        text: str = decoder.decode([previous, token]).removeprefix(decoder.decode([previous]))
        return text.encode()


def _decoding_steps(decoder: dict[str, Any] | None) -> set[str]:
    if decoder is None:
        return set()
    return {decoder["type"]}.union(*map(_decoding_steps, decoder.get("decoders", ())))
