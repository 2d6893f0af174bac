"""The client's time, which moves only when a test says so. A busy machine then changes nothing."""

import time
from contextlib import contextmanager

from rondo import RetryPolicy, _retry, _snapshots, _waiter

TIMEOUT = RetryPolicy().timeout
_POLL_SECONDS = 0.005


class Clock:
    """gRPC keeps real time for its own deadlines. For those, see `Fault.EXPIRE`."""

    def __init__(self, monkeypatch):
        self.now = 0
        self._racing_once = None
        for module in _retry, _snapshots:
            monkeypatch.setattr(module, "time", self)
        for waiter in _waiter.BlockingWaiter, _waiter.AsyncioWaiter:
            monkeypatch.setattr(waiter, "wait", self._on_this_clock(waiter.wait))

    def monotonic(self):
        if self._racing_once and self._racing_once.is_set():
            self.now += TIMEOUT / 4
        return self.now

    def advance(self, seconds):
        self.now += seconds
        time.sleep(2 * _POLL_SECONDS)  # Gives a client that is waiting the chance to notice.

    @contextmanager
    def racing_once(self, event):
        """Within the block, every timeout runs out from when the event is next set."""
        event.clear()
        self._racing_once = event
        try:
            yield
        finally:
            self._racing_once = None

    def _on_this_clock(self, real_wait):
        async def wait(waiter, future, timeout):
            deadline = self.monotonic() + timeout
            while not future.done() and self.monotonic() < deadline:
                await real_wait(waiter, future, _POLL_SECONDS)

        return wait
