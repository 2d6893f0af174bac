"""Input and output. Text from a model, a server or a file never drives the terminal."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CONTROLS = {*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")}
_ESCAPES = {code: f"\\x{code:02x}" for code in _CONTROLS}


def escape(text: str) -> str:
    return text.translate(_ESCAPES)


def set_up_streams() -> None:
    """Piped input may come from Windows, and a reply may not fit the terminal's encoding."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")


def show(text: str) -> None:
    """Writes to standard output. A pipe or a file gets the text exactly."""
    print(escape(text) if sys.stdout.isatty() else text, end="", flush=True)


def show_path(path: Path) -> None:
    """A pipe gets the path's own bytes, whatever their encoding."""
    if sys.stdout.isatty():
        show(f"{path}\n")
    else:
        sys.stdout.buffer.write(os.fsencode(path) + b"\n")


def tell(note: str) -> None:
    """Writes a line to standard error."""
    print(escape(note), file=sys.stderr)


def lines(greeting: str) -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.removesuffix("\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing)
    tell(greeting)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()


@contextmanager
def interrupt_caught() -> Iterator[Callable[[], bool]]:
    """A first Ctrl-C is only noted, so that what was printed is what the state holds."""
    caught = False

    def note(*_: object) -> None:
        nonlocal caught
        caught = True
        signal.signal(signal.SIGINT, previous)

    previous = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: caught
    finally:
        signal.signal(signal.SIGINT, previous)
