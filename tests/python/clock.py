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
        self._expiry_event = None
        for module in _retry, _snapshots:
            monkeypatch.setattr(module, "time", self)
        for waiter in _waiter.BlockingWaiter, _waiter.AsyncioWaiter:
            monkeypatch.setattr(waiter, "wait", self._on_this_clock(waiter.wait))

    def monotonic(self):
        if self._expiry_event and self._expiry_event.is_set():
            self.now += TIMEOUT / 4
        return self.now

    def advance(self, seconds):
        self.now += seconds
        time.sleep(2 * _POLL_SECONDS)  # Gives a client that is waiting the chance to notice.

    @contextmanager
    def expiring_after(self, event):
        """Within the block, time jumps ahead once the event is set, so every timeout expires."""
        event.clear()
        self._expiry_event = event
        try:
            yield
        finally:
            self._expiry_event = None

    def _on_this_clock(self, real_wait):
        async def wait(waiter, future, timeout):
            deadline = self.monotonic() + timeout
            while not future.done() and self.monotonic() < deadline:
                await real_wait(waiter, future, _POLL_SECONDS)

        return wait
