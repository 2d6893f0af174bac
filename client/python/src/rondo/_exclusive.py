"""Keeps threads and tasks from corrupting an object that they share."""

from threading import Lock, RLock

CLAIMS_LOCK = RLock()
"""Guards the claims on sessions and shared batches. It is never held during a wait.

One lock serves them all, since a message claims many at once.
"""


class Exclusive:
    """A block for one thread or task at a time. A second one raises, as waiting could deadlock."""

    def __init__(self, complaint: str) -> None:
        self._complaint = complaint
        self._lock = Lock()

    def __enter__(self) -> None:
        if not self._lock.acquire(blocking=False):
            raise RuntimeError(self._complaint)

    def __exit__(self, *_: object) -> None:
        self._lock.release()
