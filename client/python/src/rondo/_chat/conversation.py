"""Turns of text in one session."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

from tokenizers import Tokenizer

from rondo import Session
from rondo._chat.template import ChatTemplate
from rondo._chat.terminal import show
from rondo._chat.text import Decoder, encode_continuation, special_ids
from rondo._generation import Finish

_TAIL_TOKENS = 8  # More than a character can span.


@dataclass(frozen=True)
class Drawing:
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None


class Conversation:
    """Without a template, the model continues the text, and each turn joins it on a new line.

    A reply that is cut within a character leaves its line open. The character is shown when the
    reply goes on, or U+FFFD is when something else follows.

    Attributes:
        tail: The last tokens of the session, as far as they are known.
    """

    def __init__(
        self,
        session: Session,
        tail: Sequence[int],
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        system: str | None,
        drawing: Drawing,
    ) -> None:
        self.tail = list(tail[-_TAIL_TOKENS:])
        self._session = session
        self._tokenizer = tokenizer
        self._template = template
        self._system = system
        self._drawing = drawing
        self._stop_ids = {*session.model.stop_token_ids, *self._ends_of_turn()}
        self._decoder = Decoder(tokenizer, self._stop_ids)
        self._decoder.restart(self.tail)
        self._line_is_open = False

    @property
    def can_go_on(self) -> bool:
        """Whether an empty turn has something to continue."""
        reply_is_over = self._template and self.tail and self.tail[-1] in self._stop_ids
        return self._session.position > 0 and not reply_is_over

    def take_turn(self, text: str, should_stop: Callable[[], bool]) -> Finish | None:
        """Shows the reply to `text`, or if that is empty, more of the last reply."""
        prompt = self._prompt(text) if text or not self._session.position else []
        if prompt:
            self.end_reply()
        start = self._session.position
        try:
            generation = self._session.generate(
                prompt,
                **asdict(self._drawing),
                stop_token_ids=sorted(self._stop_ids),
                show_progress=True,
                should_stop=should_stop,
            )
        finally:  # A long prompt may have been stopped part of the way.
            self._extend_tail(prompt[: self._session.position - start])
        self._decoder.restart(self.tail)
        self._line_is_open = True
        with generation:
            for token_id in generation:
                show(self._decoder.step(token_id))
                self._extend_tail([token_id])
        if not self._decoder.is_within_character:
            self.end_line()
        return generation.finish

    def end_reply(self) -> None:
        """The last reply will not go on."""
        if rest := self._decoder.finish():
            show(rest)
            self._line_is_open = True
        self.end_line()

    def end_line(self) -> None:
        if self._line_is_open:
            show("\n")
        self._line_is_open = False

    def _extend_tail(self, token_ids: Sequence[int]) -> None:
        self.tail = [*self.tail, *token_ids][-_TAIL_TOKENS:]

    def _prompt(self, text: str) -> list[int]:
        try:
            f"{self._system}{text}".encode()
        except UnicodeError:
            raise ValueError("the input is not valid UTF-8") from None
        tokenizer, template = self._tokenizer, self._template
        if self._session.position == 0:
            whole = template.first_turn(text, self._system) if template else text
            return list(tokenizer.encode(whole, add_special_tokens=not template).ids)
        if not template:
            return encode_continuation(tokenizer, f"\n{text}")
        ids = encode_continuation(tokenizer, template.next_turn(text))
        # A model that ended its own turn has drawn the template's closing token already.
        if self.tail and self.tail[-1] in self._stop_ids:
            closing = self._closing(ids)
            if closing and closing[-1] == self.tail[-1]:
                return ids[len(closing) :]
        return ids

    def _ends_of_turn(self) -> set[int]:
        """A checkpoint's config often names only the end of a text, and not that of a turn."""
        if not self._template:
            return set()
        ids = encode_continuation(self._tokenizer, self._template.next_turn("Hello"))
        eos_id = self._tokenizer.token_to_id(self._template.eos_token or "")
        ends = (*self._closing(ids)[-1:], eos_id)
        size = self._session.model.vocabulary_size
        return {id for id in special_ids(self._tokenizer) if id in ends and id < size}

    def _closing(self, turn: list[int]) -> list[int]:
        """The start of a later turn, up to its first special token, if only spaces precede that."""
        specials = special_ids(self._tokenizer) | set(self._session.model.stop_token_ids)
        count = next((index for index, id in enumerate(turn) if id in specials), None)
        if count is None or self._tokenizer.decode(turn[:count]).strip():
            return []
        return turn[: count + 1]
