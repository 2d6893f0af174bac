"""A conversation whose replies go to standard output."""

from collections.abc import Callable

from rondo._terminal import show
from rondo.text._conversation import Conversation, Transcript
from rondo.text._history import Tokens


class ShownConversation(Conversation):
    """Shows each reply on lines of its own.

    A reply that is cut within a character leaves its line open. The character is shown when the
    reply goes on, or U+FFFD is when something else follows.
    """

    _line_is_open = False

    @property
    def record(self) -> tuple[Transcript, Tokens]:
        """What a later run needs: the transcript, and the session's last tokens."""
        return self._transcript, self._tail()

    def show_reply(self, generate: Callable[..., object]) -> None:
        """Calls `generate`, a method such as `say` that lacks only its `on_text`."""
        generate(on_text=self._show)
        self._line_is_open = True
        if not self._decoder.is_within_character:
            self.end_line()

    def end_reply(self) -> None:
        """The last reply will not go on."""
        if rest := self._decoder.finish():
            self._show(rest)
        self.end_line()

    def end_line(self) -> None:
        if self._line_is_open:
            show("\n")
        self._line_is_open = False

    def _show(self, text: str) -> None:
        show(text)
        self._line_is_open = True
