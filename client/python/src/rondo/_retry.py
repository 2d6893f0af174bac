"""When to send a request again, and what its attempts add up to."""

import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc

from rondo import errors
from rondo._wire import Outcome

_OUT_OF_TURN = (errors.WrongPositionError, errors.EarlierAppendFailedError)
_NOT_NOW = (errors.OverloadedError, errors.ShuttingDownError, errors.SessionUnavailableError)
_TURNED_AWAY = (
    *_NOT_NOW,
    errors.UnauthenticatedError,
    errors.CancelledError,
    errors.DeadlineExceededError,
)
_jitter = random.SystemRandom()  # Leaves the caller's seeded generator alone.


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """How lost connections, restarts and overload are retried. Times are in seconds."""

    timeout: float = 60.0
    """For one call, with all its attempts and pauses. A restart that takes less is ridden out."""
    first_contact: float = 2.0
    """A client that has never had an answer makes no new attempt after this long."""
    max_attempts: int | None = None
    first_pause: float = 0.01
    """Pauses double from the first to the longest, and each is cut by up to half at random."""
    longest_pause: float = 0.5

    def __post_init__(self) -> None:
        if not (0 < self.timeout < 1e9 and (self.max_attempts is None or self.max_attempts >= 1)):
            raise ValueError(f"timeout and max_attempts must be positive and finite: {self}")
        if not (self.first_contact >= 0 and self.first_pause >= 0 and self.longest_pause >= 0):
            raise ValueError(f"times must not be negative: {self}")


def schedule(policy: RetryPolicy, reached: Callable[[], bool]) -> Iterator[tuple[float, float]]:
    """Yields the pause before each attempt at one call, and the timeout of that attempt."""
    start = time.monotonic()
    yield 0, policy.timeout
    longest = policy.first_pause
    for _ in itertools.count() if policy.max_attempts is None else range(policy.max_attempts - 1):
        pause = longest * _jitter.uniform(0.5, 1)
        elapsed = time.monotonic() + pause - start
        timeout = policy.timeout - elapsed
        if timeout <= 0 or (elapsed >= policy.first_contact and not reached()):
            return
        yield pause, timeout
        longest = min(2 * longest, policy.longest_pause)


def is_transient(outcome: Outcome) -> bool:
    if isinstance(outcome, errors.TransportError):
        return outcome.code == grpc.StatusCode.UNAVAILABLE
    return isinstance(outcome, _NOT_NOW)


def is_worth_resending(outcome: Outcome) -> bool:
    """Appends behind one that failed transiently are out of turn, and go again with it."""
    return is_transient(outcome) or isinstance(outcome, _OUT_OF_TURN)


def leaves_doubt(error: errors.RondoError) -> bool:
    """Says nothing about what earlier calls with the same request have done."""
    return isinstance(error, (errors.TransportError, *_TURNED_AWAY))


def doubt_stands(earlier: Outcome | None, later: Outcome) -> bool:
    """An attempt that got no answer may have committed.

    A server that turns the next one away without looking at its request id has not said otherwise.
    """
    return isinstance(earlier, errors.TransportError) and isinstance(later, _TURNED_AWAY)
