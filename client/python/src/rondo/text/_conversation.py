"""Turns of text in a session."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeAlias

from rondo import Controls, Session, errors
from rondo._generation import Finish
from rondo._tokens import check_context, check_token_ids
from rondo.text._history import History, Tokens
from rondo.text._prompter import Prompter
from rondo.text._template import Message

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

TAIL_TOKENS = 8  # More than a character can span.
# Sending this many tokens again costs less than a call of their own, to put a fork after them.
_FEW_TOKENS = 64
_LAST_TURN = "last turn"

OnText: TypeAlias = Callable[[str], object] | None


class _Settings(Controls, total=False):
    """The keywords of `Session.generate`."""

    max_tokens: int
    show_progress: bool
    should_stop: Callable[[], bool] | None


@dataclass(frozen=True)
class Transcript:
    """All that a conversation is. A session only saves computing it again."""

    messages: tuple[Message, ...]  # After any system prompt, the user's and the replies in turn.
    token_ids: Tokens = ()  # The last prompt, and what was sampled after it.
    last_turn_start: int = 0  # How many tokens there were before the last turn.

    @staticmethod
    def opening(system: str | None) -> "Transcript":
        return Transcript(() if system is None else (Message("system", system),))

    @property
    def has_turn(self) -> bool:
        return len(self.messages) >= 2


@dataclass(frozen=True, eq=False)
class Mark:
    """A place in a conversation, to return to any number of times."""

    _transcript: Transcript


class Conversation:
    """Each reply is sampled after exactly the tokens that the template gives for all the messages.

    Usually the session holds their start, and only the rest is sent. If the template has rewritten
    earlier turns, as some do to drop reasoning, the session first goes back to before the change.

    The methods that generate return the reply. They call `on_text` with each piece of it as it
    comes, and take the settings of `Session.generate`. If no token was sampled when one of them
    raises, the messages are as they were.

    Attributes:
        finish: Why the last reply ended. None if it was stopped early.
    """

    def __init__(self, history: History, prompter: Prompter, transcript: Transcript) -> None:
        self.finish: Finish | None = None
        self._history = history
        self._prompter = prompter
        self._transcript = transcript
        self._decoder = prompter.decoder()
        self._restart_decoder()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def messages(self) -> tuple[Message, ...]:
        return self._transcript.messages

    @property
    def session(self) -> Session:
        """To be read, and not moved. Another takes its place whenever the chat goes back."""
        return self._history.session

    @property
    def can_go_on(self) -> bool:
        """Whether there is a reply that was cut short, or any text of a raw chat."""
        prompter, tail = self._prompter, self._tail()
        is_complete = prompter.has_template and tail and tail[-1] in prompter.stop_ids
        return bool(self._history.unknown_tokens or tail) and not is_complete

    def say(self, text: str, *, on_text: OnText = None, **settings: "Unpack[_Settings]") -> str:
        """Adds a message of the user's, and samples the reply."""
        return self._take_turn(self.messages, self._transcript.token_ids, text, on_text, settings)

    def edit(self, text: str, *, on_text: OnText = None, **settings: "Unpack[_Settings]") -> str:
        """Replaces the user's last message, and samples a reply in place of the last."""
        earlier = self._last_turn().token_ids[: self._transcript.last_turn_start]
        return self._take_turn(self.messages[:-2], earlier, text, on_text, settings)

    def regenerate(self, *, on_text: OnText = None, **settings: "Unpack[_Settings]") -> str:
        """Samples a reply in place of the last."""
        return self.edit(self._last_turn().messages[-2].content, on_text=on_text, **settings)

    def go_on(self, *, on_text: OnText = None, **settings: "Unpack[_Settings]") -> str:
        """Samples more of the last reply, and returns only that."""
        if not self.can_go_on:
            raise ValueError("there is no unfinished reply to go on with")
        self._history.go_back_for(self._transcript.token_ids)
        return self._generate(self._transcript, on_text, settings)

    def mark(self) -> Mark:
        """Holds a fork of the session on the server, until `release` or `close`."""
        mark = Mark(self._transcript)
        self._history.keep_fork(mark)
        return mark

    def return_to(self, mark: Mark) -> None:
        """Every mark stays valid, those made after this one too."""
        self._restore(mark._transcript)
        self.finish = None

    def release(self, mark: Mark) -> None:
        """Frees the mark's fork. A return to the mark then computes its tokens again."""
        self._history.drop_fork(mark)

    def close(self) -> None:
        """Ends the session and its forks."""
        self._history.close()

    def _last_turn(self) -> Transcript:
        if not self._transcript.has_turn:
            raise ValueError("there is no turn to take again")
        return self._transcript

    def _take_turn(
        self,
        before: tuple[Message, ...],
        earlier: Tokens,
        text: str,
        on_text: OnText,
        settings: _Settings,
    ) -> str:
        history, prompter = self._history, self._prompter
        messages = (*before, Message("user", text))
        prompt = prompter.encode(messages, earlier)
        check_context(self.session.model, history.unknown_tokens, len(prompt) + 1)
        stable = prompt[: prompter.stable_length(messages, earlier, prompt)]
        reply = Message("assistant", prompter.start_of_reply(prompt))
        try:
            history.go_back_for(prompt)
            if len(stable) > len(history.token_ids) + _FEW_TOKENS:
                history.advance(
                    stable, settings.get("show_progress", False), settings.get("should_stop")
                )
            history.keep_fork(_LAST_TURN)
            turn = Transcript((*messages, reply), prompt, last_turn_start=len(earlier))
            return self._generate(turn, on_text, settings)
        except (errors.BadRequestError, errors.CancelledError, errors.TooLargeError):
            self._restore(self._transcript)
            raise

    def _generate(self, turn: Transcript, on_text: OnText, settings: _Settings) -> str:
        """Sends what the session lacks of the turn's tokens, and adds to its last message."""
        history = self._history
        model = self.session.model
        settings = {"max_tokens": model.max_generate_tokens, **settings}
        if not settings.get("ignore_eos"):
            given = settings.get("stop_token_ids")
            stops = [] if given is None else check_token_ids(model, given).tolist()
            settings["stop_token_ids"] = sorted({*stops, *self._prompter.stop_ids})
        try:
            generation = self.session.generate(turn.token_ids[len(history.token_ids) :], **settings)
        finally:
            history.note_progress(turn.token_ids)
        self._transcript = turn
        self._restart_decoder()
        pieces = []
        try:
            with generation:
                for token_id in generation:
                    pieces.append(self._decoder.step(token_id))
                    if on_text and pieces[-1]:
                        on_text(pieces[-1])
        finally:  # If `on_text` raised, the session holds tokens that it has not seen.
            pieces += map(self._decoder.step, generation.token_ids[len(pieces) :])
            history.token_ids = (*turn.token_ids, *generation.token_ids)
            last = [Message(role, text + "".join(pieces)) for role, text in turn.messages[-1:]]
            messages = (*turn.messages[:-1], *last)
            self._transcript = replace(turn, messages=messages, token_ids=history.token_ids)
            self.finish = generation.finish
        return "".join(pieces)

    def _restore(self, transcript: Transcript) -> None:
        self._history.go_back_for(transcript.token_ids)
        self._history.advance(transcript.token_ids)
        self._transcript = transcript
        self._restart_decoder()

    def _tail(self) -> Tokens:
        tokens = (*self._prompter.known_tail, *self._transcript.token_ids[-TAIL_TOKENS:])
        return tokens[-TAIL_TOKENS:]

    def _restart_decoder(self) -> None:
        self._decoder.restart(self._tail())
