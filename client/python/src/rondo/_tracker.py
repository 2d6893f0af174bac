"""The rules that give each append its epoch, position and request id. They do no I/O."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rondo._autograd import AutogradHistory
from rondo._exclusive import CLAIMS_LOCK
from rondo._info import ModelInfo
from rondo._wire import Outcome
from rondo.errors import NotFiniteError, ReplyLostError
from rondo.v1 import rondo_pb2 as pb


def new_id() -> str:
    return secrets.token_hex(12)


@dataclass(frozen=True)
class _Cursor:
    position: int
    appends: int = 0  # Tells apart appends at one position.
    awaits_epoch: bool = False  # An open or a rewind is in flight, and will start a new epoch.


class Tracker:
    """A session's epoch and position, as its client knows them. At epoch 0 it is not yet open.

    The position moves only when the server confirms that this tracker's own append committed. The
    same tokens in the same place get the same request id, so repeating an append that ended in
    doubt applies it once either way. Other tokens are refused if it did commit.

    An append is prepared when it is sent, and settled when its outcome is known. A sender is any
    object that stands for one call or pipeline, and only one at a time may have appends between
    the two. `check_free`, `prepare` and `settle` are called under `CLAIMS_LOCK`.
    """

    def __init__(self, model: ModelInfo, id: str, epoch: int = 0, position: int = 0) -> None:
        self.model = model
        self.id = id
        self.epoch = epoch
        self.generation: object = None  # One that is open. Nothing else may move the session.
        self.history = AutogradHistory()
        self._request_prefix = new_id()
        self._confirmed = _Cursor(position)
        self._next = self._confirmed  # Past the unsettled appends.
        self._unsettled = 0
        self._sender: object = None  # Of the unsettled appends.
        self._caller: object = None  # Holds the session between its messages too.

    @property
    def position(self) -> int:
        return self._confirmed.position

    @property
    def awaits_epoch(self) -> bool:
        return self._next.awaits_epoch

    def check_free(self, sender: object = None) -> None:
        """Two senders could mix their tokens, or settle out of order."""
        if self.generation is not None:
            raise RuntimeError(f"session {self.id!r} is generating: read on, or stop_generating()")
        if self._caller not in (None, sender) or (self._unsettled and self._sender is not sender):
            raise RuntimeError(f"session {self.id!r} has appends in flight in another call")

    @contextmanager
    def held(self) -> Iterator[object]:
        """Yields a sender that has the session to itself, for a call of many messages."""
        with CLAIMS_LOCK:
            self.check_free()
            sender = self._caller = object()
        try:
            yield sender
        finally:
            self._caller = None

    def request_id(self, *content: object) -> str:
        """The same content in the same place gets the same id, and nothing else does."""
        at = self._next
        return f"{self._request_prefix}-{at.position:x}-{hash((at.appends, *content)):x}"

    def confirm(self, position: int) -> None:
        """For a generation, which the server has said is this far."""
        self._confirmed = self._next = _Cursor(position, self._confirmed.appends + 1)

    def prepare(self, append: pb.SessionAppend, sender: object) -> pb.SessionAppend:
        """Fills in the session, epoch, position and request id. It must be settled, in order."""
        at = self._next
        append.model, append.session, append.open = self.model.name, self.id, self.epoch == 0
        # With the old epoch, a step behind a rewind might run although the rewind was refused.
        append.epoch = 0 if at.awaits_epoch else self.epoch
        append.position = at.position
        # Shared values are never read here. So each such append is a new request, and cannot be
        # mistaken for other tokens that ended in doubt.
        values = [new_id()] if append.shared_tokens else [tensor.data for tensor in append.inputs]
        append.request_id = self.request_id(append.draft, append.rewind, append.readout, *values)
        awaits_epoch = at.awaits_epoch or _starts_epoch(append)
        self._next = _Cursor(_position_after(append), at.appends + 1, awaits_epoch)
        self._unsettled += 1
        self._sender = sender
        return append

    def settle(self, append: pb.SessionAppend, outcome: Outcome) -> None:
        if _has_committed(append, outcome):
            if _starts_epoch(append) and outcome.epoch:
                self.epoch = outcome.epoch
            self._confirmed = _Cursor(_position_after(append), self._confirmed.appends + 1)
        self._unsettled -= 1
        if not self._unsettled:
            self._next = self._confirmed


class SessionBase:
    """What plain and asyncio sessions can tell without a call."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    @property
    def model(self) -> ModelInfo:
        return self._tracker.model

    @property
    def id(self) -> str:
        return self._tracker.id

    @property
    def epoch(self) -> int:
        return self._tracker.epoch

    @property
    def position(self) -> int:
        """The last position that the server confirmed."""
        return self._tracker.position

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r} of {self.model.name!r} at {self.position}>"


def _has_committed(append: pb.SessionAppend, outcome: Outcome) -> bool:
    if isinstance(outcome, NotFiniteError):  # A decode commits all the same.
        moved = (outcome.epoch, outcome.position) != (append.epoch, append.position)
        return bool(outcome.epoch) and moved
    return isinstance(outcome, pb.AppendResult | ReplyLostError)


def _starts_epoch(append: pb.SessionAppend) -> bool:
    return append.open or append.rewind > 0


def _position_after(append: pb.SessionAppend) -> int:
    return max(append.position - append.rewind, 0) + count_tokens(append)


def count_tokens(append: pb.SessionAppend) -> int:
    return append.inputs[0].shape[0] if append.inputs else append.shared_tokens
