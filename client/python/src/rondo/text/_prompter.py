"""From messages to the tokens of a prompt."""

from collections.abc import Sequence

from tokenizers import Tokenizer

from rondo import ModelInfo
from rondo.text._codec import Decoder, encode_continuation, special_ids
from rondo.text._history import Tokens
from rondo.text._template import ChatTemplate, Message

_REASONING_OPENER = "<think>"


class Prompter:
    """A checkpoint's tokenizer and template, if it has one.

    Args:
        known_tail: If the conversation continues turns whose text is unknown, those of their
            last tokens that are known.

    Attributes:
        stop_ids: The tokens that end a reply.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        model: ModelInfo,
        known_tail: Tokens | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._model = model
        self._is_continuation = known_tail is not None
        self.known_tail = known_tail or ()
        self.has_template = template is not None
        self.stop_ids = {*model.stop_token_ids, *self._ends_of_turn()}

    def decoder(self) -> Decoder:
        return Decoder(self._tokenizer, self.stop_ids)

    def encode(self, messages: Sequence[Message], earlier: Tokens) -> Tokens:
        """The whole prompt for a reply to the last message.

        Args:
            earlier: The tokens of the turns before it, which only a raw chat keeps as they are.
        """
        try:
            "".join(message.content for message in messages).encode()
        except UnicodeError:
            raise ValueError("the input is not valid UTF-8") from None
        tokenizer, template, text = self._tokenizer, self._template, messages[-1].content
        if not template:
            if earlier or self._is_continuation:
                return (*earlier, *encode_continuation(tokenizer, f"\n{text}"))
            return tuple(tokenizer.encode(text).ids)
        if not self._is_continuation:
            return tuple(tokenizer.encode(template.render(messages), add_special_tokens=False).ids)
        ids = encode_continuation(tokenizer, template.render_continuation(messages))
        # A model that ended its own turn has sampled the template's closing token already.
        closing = self._closing(ids)
        if closing and closing[-1] in self.stop_ids and self.known_tail[-1:] == (closing[-1],):
            return tuple(ids[len(closing) :])
        return tuple(ids)

    def stable_length(self, messages: Sequence[Message], earlier: Tokens, prompt: Tokens) -> int:
        """How much of the prompt would outlast an edit of the last message, and another turn."""
        if not self._template:
            return len(earlier)
        later = [Message(role, "?") for role in ("user", "assistant", "user")]
        other = self.encode([*messages[:-1], *later], earlier)
        differences = (at for at, (a, b) in enumerate(zip(prompt, other, strict=False)) if a != b)
        return next(differences, min(len(prompt), len(other)))

    def start_of_reply(self, prompt: Tokens) -> str:
        """Some templates open the reasoning for the model, and later look for both of its tags."""
        end: str = self._tokenizer.decode(prompt[-2 * len(_REASONING_OPENER) :], False)
        if self._template and end.rstrip().endswith(_REASONING_OPENER):
            return end[end.rindex(_REASONING_OPENER) :]
        return ""

    def _ends_of_turn(self) -> set[int]:
        """A checkpoint's config often names only the end of a text, and not that of a turn."""
        if not self._template:
            return set()
        turn = self._template.render_continuation([Message("user", "Hello")])
        closing = self._closing(encode_continuation(self._tokenizer, turn))
        ends = (*closing[-1:], self._tokenizer.token_to_id(self._template.eos_token or ""))
        size = self._model.vocabulary_size
        return {id for id in special_ids(self._tokenizer) if id in ends and id < size}

    def _closing(self, turn: list[int]) -> list[int]:
        """The start of a later turn, up to its first special token, if only spaces precede that."""
        specials = special_ids(self._tokenizer) | set(self._model.stop_token_ids)
        count = next((index for index, id in enumerate(turn) if id in specials), None)
        if count is None or self._tokenizer.decode(turn[:count]).strip():
            return []
        return turn[: count + 1]
