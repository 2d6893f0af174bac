"""A session that can go back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeAlias

from rondo import Client, Session, errors

Tokens: TypeAlias = tuple[int, ...]

_GONE = (
    errors.RolledBackError,
    errors.SessionClosedError,
    errors.SessionExpiredError,
    errors.SessionLostError,
    errors.UnknownSessionError,
)


@dataclass(frozen=True)
class _Fork:
    session: Session
    token_ids: Tokens


class History:
    """Knows a session's tokens, and keeps forks of it at places that it may return to.

    A recurrent state cannot be trimmed, so going back puts a copy of a fork, or a new session, in
    the session's place. The forks only save time: what one lacks is sent again.

    Attributes:
        session: The current one.
        token_ids: What it holds after its first `unknown_tokens`.
        unknown_tokens: How many it came with whose ids were not given. It cannot go back past them.
    """

    def __init__(self, client: Client, session: Session, token_ids: Tokens = ()) -> None:
        self.session = session
        self.token_ids = token_ids
        self.unknown_tokens = session.position - len(token_ids)
        self._client = client
        self._origin = session.fork() if self.unknown_tokens else None
        self._forks: dict[object, _Fork] = {}

    def keep_fork(self, key: object) -> None:
        """Of the session as it is now, in place of any earlier one with this key."""
        self.drop_fork(key)
        if self.token_ids:
            with suppress(errors.PoolFullError, errors.QuotaExceededError):
                self._forks[key] = _Fork(self.session.fork(), self.token_ids)

    def drop_fork(self, key: object) -> None:
        if fork := self._forks.pop(key, None):
            with suppress(*_GONE):
                fork.session.close()

    def go_back_for(self, target: Tokens) -> None:
        """Leaves the session with the longest start of `target` that is at hand."""
        held = len(self.token_ids) if _starts_with(target, self.token_ids) else -1
        for key, fork in sorted(self._forks.items(), key=lambda item: -len(item[1].token_ids)):
            if len(fork.token_ids) > held and _starts_with(target, fork.token_ids):
                try:
                    copy = fork.session.fork()
                except _GONE:
                    self.drop_fork(key)
                else:
                    return self._replace(copy, fork.token_ids)
        if held < 0:
            origin = self._origin
            self._replace(origin.fork() if origin else self._client.open(self.session.model), ())

    def advance(
        self,
        target: Tokens,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> None:
        """Appends the rest of `target`, whose start the session must hold."""
        try:
            if rest := target[len(self.token_ids) :]:
                self.session.append_tokens(
                    rest, show_progress=show_progress, should_stop=should_stop
                )
        finally:
            self.note_progress(target)

    def note_progress(self, target: Tokens) -> None:
        """After the rest of `target` was sent. A long prompt may stop part of the way."""
        self.token_ids = target[: self.session.position - self.unknown_tokens]

    def close(self) -> None:
        self._close_forks()
        self.session.close()

    def _close_forks(self) -> None:
        for key in list(self._forks):
            self.drop_fork(key)
        if self._origin:
            with suppress(*_GONE):
                self._origin.close()

    def _replace(self, session: Session, token_ids: Tokens) -> None:
        old, self.session, self.token_ids = self.session, session, token_ids
        with suppress(*_GONE):
            old.close()


def _starts_with(whole: Tokens, start: Tokens) -> bool:
    return whole[: len(start)] == start
