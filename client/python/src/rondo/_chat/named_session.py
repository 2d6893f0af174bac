"""A session that outlasts the chat, and that is never restarted from zeros unasked."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rondo import Client, ModelInfo, Session, errors
from rondo._files import replacing
from rondo._terminal import tell
from rondo.text._conversation import Transcript
from rondo.text._history import History, Tokens
from rondo.text._template import Message


@dataclass(frozen=True)
class _Bookmark:
    """What this machine remembers of a session.

    To a server, a new id and one that it has forgotten are both unknown. This tells them apart.
    """

    fingerprint: str
    position: int
    tail: list[int]
    transcript: dict[str, Any] | None = None  # If it is known from the session's start.
    is_being_replaced: bool = False


class NamedSession(History):
    """Resumes the session `id`, or opens it. It is kept, and saved after every turn.

    Args:
        server_key: Tells apart the servers and models on which the user may have this id.
        reopen: If the session is gone, starts it again from zeros.

    Attributes:
        transcript: As an earlier run left it, if the session is still there.
        known_tail: Otherwise, if the session is not new, those of its last tokens that are known.
    """

    def __init__(
        self, client: Client, model: ModelInfo, id: str, server_key: Sequence[str], *, reopen: bool
    ) -> None:
        server = client.info()
        self._is_durable = server.durable
        self._path = _bookmark_path([*server_key, server.identity, id])
        bookmark = self._read_bookmark()
        session = _resume_or_open(client, model, id, bookmark, reopen)
        tail = _find_tail(session, bookmark)
        self.transcript = _find_transcript(session, bookmark, tail)
        super().__init__(client, session, self.transcript.token_ids if self.transcript else ())
        self.known_tail = tuple(tail) if self.unknown_tokens else None
        session.keep()
        if not self._is_durable:
            tell(f"the server has no state folder, so session {id!r} ends when it stops")
        self.save(self.transcript, tail)

    def save(self, transcript: Transcript | None, tail: Sequence[int]) -> None:
        if self._is_durable:
            self.session.save()
        whole = asdict(transcript) if transcript and not self.unknown_tokens else None
        fingerprint = self.session.model.fingerprint
        self._bookmark = _Bookmark(fingerprint, self.session.position, list(tail), whole)
        self._write_bookmark(self._bookmark)

    def close(self) -> None:
        self._close_forks()

    def _replace(self, session: Session, token_ids: Tokens) -> None:
        """The id must be freed first. A later run must not take that for a user's close."""
        with session:
            self._write_bookmark(replace(self._bookmark, is_being_replaced=True))
            self.session.close()
            self.session, self.token_ids = session.fork(self.session.id), token_ids
        self.session.keep()
        if self._is_durable:
            self.session.save()
        self._write_bookmark(self._bookmark)

    def _write_bookmark(self, bookmark: _Bookmark) -> None:
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self._path) as file:
                file.write(json.dumps(asdict(bookmark)).encode())
        except OSError as error:
            tell(f"a loss of this session may go unnoticed, since it cannot be noted: {error}")

    def _read_bookmark(self) -> _Bookmark | None:
        try:
            return _Bookmark(**json.loads(self._path.read_bytes()))
        except OSError:
            return None
        except (ValueError, TypeError):  # Damaged, it still shows that there was a session.
            return _Bookmark(fingerprint="", position=0, tail=[])


def default_state_dir(id: str) -> Path:
    """One for each session, since two chats' servers cannot share a folder."""
    return _path_for([id])


def _bookmark_path(key: Sequence[str]) -> Path:
    return _path_for(key).with_suffix(".json")


def _path_for(key: Sequence[str]) -> Path:
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return home / "rondo-chat" / hashlib.sha256(json.dumps(key).encode()).hexdigest()


def _resume_or_open(
    client: Client, model: ModelInfo, id: str, bookmark: _Bookmark | None, reopen: bool
) -> Session:
    loss: str | None = None
    try:
        session = client.resume(model, id)
    except errors.SessionClosedError:
        if bookmark and bookmark.is_being_replaced:  # Otherwise somebody ended it on purpose.
            loss = f"session {id!r} was lost when a run stopped while going back to an earlier turn"
    except errors.UnknownSessionError:
        loss = _explain_unknown(model, id, bookmark) if bookmark else None
    except errors.SessionExpiredError as error:
        loss = str(error)
    except errors.SessionLostError as error:
        loss = str(error)
        if reopen:
            client.close_session(model, id)  # Until then its id is refused.
    else:
        crash = ", its last save before the server crashed" if session.info().rolled_back else ""
        tell(f"session {id!r} goes on from position {session.position}{crash}")
        return session
    if loss and not reopen:
        raise ValueError(f"{loss}. Give --reopen to start it again from zeros")
    session = client.open(model, id)
    tell(f"opened new session {id!r}")
    return session


def _explain_unknown(model: ModelInfo, id: str, bookmark: _Bookmark) -> str:
    if bookmark.fingerprint and bookmark.fingerprint != model.fingerprint:
        return f"session {id!r} belongs to other weights than those of model {model.name!r}"
    return (
        f"session {id!r} has been used before, but the server does not know it: the server may "
        "have restarted without its state"
    )


def _find_tail(session: Session, bookmark: _Bookmark | None) -> list[int]:
    """The last tokens of the session, if the server or the bookmark has them."""
    latest = session.latest_generation()
    if not latest or latest.start_position + len(latest.token_ids) != session.position:
        return []
    sampled = latest.token_ids
    # The bookmark reaches back into earlier turns, which a very short reply may need.
    marked = bookmark.tail if bookmark and bookmark.position == session.position else []
    return marked if marked[-len(sampled) :] == sampled else sampled


def _find_transcript(
    session: Session, bookmark: _Bookmark | None, tail: list[int]
) -> Transcript | None:
    """None if a crash or another client has moved the session since the bookmark was written."""
    if not (bookmark and bookmark.transcript and bookmark.position == session.position > 0):
        return None
    saved = bookmark.transcript
    token_ids = saved["token_ids"]
    if len(token_ids) != session.position or token_ids[len(token_ids) - len(tail) :] != tail:
        return None
    messages = tuple(Message(*message) for message in saved["messages"])
    return Transcript(messages, tuple(token_ids), saved["last_turn_start"])
