"""When to send a request again, and what its attempts add up to."""

import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from rondo import errors
from rondo._wire import Outcome

_OUT_OF_ORDER = (errors.WrongPositionError, errors.EarlierAppendFailedError)
_jitter = random.SystemRandom()  # Leaves the caller's seeded generator alone.


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """How lost connections, restarts and overload are retried. Times are in seconds."""

    timeout: float = 60.0
    """For one call, with all its attempts and pauses. A restart that takes less is ridden out.

    It starts afresh while a generation or a snapshot flows, and while the server says that it is
    stopping. A network on a CPU gets this long for every 128 tokens of a message.
    """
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


class Attempts:
    """Yields the pause before each attempt at one call, and the timeout of that attempt.

    Args:
        reached: Whether the server has ever answered.
        long_timeout: For slow work, the timeout of every attempt. The policy's then counts from the
            first failure, so that a break late in the work is still retried.
    """

    def __init__(
        self, policy: RetryPolicy, reached: Callable[[], bool], long_timeout: float | None
    ) -> None:
        self._policy = policy
        self._reached = reached
        self._long_timeout = long_timeout
        self._start = time.monotonic()

    def __iter__(self) -> Iterator[tuple[float, float]]:
        policy = self._policy
        yield 0, self._long_timeout or policy.timeout
        if self._long_timeout:
            self._start = time.monotonic()
        longest = policy.first_pause
        for _ in range(policy.max_attempts - 1) if policy.max_attempts else itertools.count():
            pause = longest * _jitter.uniform(0.5, 1)
            elapsed = time.monotonic() + pause - self._start
            timeout = policy.timeout - elapsed
            if timeout <= 0 or (elapsed >= policy.first_contact and not self._reached()):
                return
            yield pause, self._long_timeout or timeout
            longest = min(2 * longest, policy.longest_pause)

    def note(self, outcomes: Iterable[Outcome]) -> None:
        """A server that is stopping may need minutes to save its sessions, and then comes back."""
        if any(isinstance(outcome, errors.ShuttingDownError) for outcome in outcomes):
            self._start = time.monotonic()


def is_transient(outcome: Outcome) -> bool:
    return isinstance(outcome, errors.RondoError) and outcome.transient


def is_worth_resending(outcome: Outcome) -> bool:
    """Appends behind one that failed transiently are out of order, and go again with it."""
    return is_transient(outcome) or isinstance(outcome, _OUT_OF_ORDER)


def is_still_in_doubt(earlier: Outcome | None, later: Outcome) -> bool:
    """An attempt that got no answer may have committed.

    A server that turns the next one away without looking at its request id has not said otherwise.
    """
    turned_away = isinstance(later, errors.RondoError) and bool(later.reason) and later.undecided
    return isinstance(earlier, errors.TransportError) and turned_away
