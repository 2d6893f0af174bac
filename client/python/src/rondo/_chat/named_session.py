"""A session that outlasts the chat, and that is never restarted from zeros unasked."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from rondo import Client, ModelInfo, Session, errors
from rondo._chat.terminal import tell
from rondo._files import replacing


@dataclass(frozen=True)
class _Bookmark:
    """What this machine remembers of a session.

    To a server, a new id and one that it has forgotten are both unknown. This tells them apart.
    """

    fingerprint: str
    position: int
    tail: list[int]


class NamedSession:
    """Resumes the session `id`, or opens it. It is kept, and saved after every turn.

    Args:
        place: Tells apart the servers and models on which the user may have this id.
        reopen: If the session is gone, starts it again from zeros.
    """

    def __init__(
        self, client: Client, model: ModelInfo, id: str, place: Sequence[str], *, reopen: bool
    ) -> None:
        server = client.info()
        self._is_durable = server.durable
        self._path = _bookmark_path([*place, server.identity, id])
        bookmark = self._read_bookmark()
        self.session = _resume_or_open(client, model, id, bookmark, reopen)
        self.tail = _find_tail(self.session, bookmark)
        self.session.keep()
        if not self._is_durable:
            tell(f"the server has no state folder, so session {id!r} ends when it stops")
        self.save(self.tail)

    def save(self, tail: Sequence[int]) -> None:
        if self._is_durable:
            self.session.save()
        bookmark = _Bookmark(self.session.model.fingerprint, self.session.position, list(tail))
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
    loss = None
    try:
        session = client.resume(model, id)
    except errors.SessionClosedError:
        pass  # Somebody ended it on purpose.
    except errors.UnknownSessionError:
        loss = bookmark and _explain_unknown(model, id, bookmark)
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
    drawn = latest.token_ids
    # The bookmark reaches back into earlier turns, which a very short reply may need.
    marked = bookmark.tail if bookmark and bookmark.position == session.position else []
    return marked if marked[-len(drawn) :] == drawn else drawn
