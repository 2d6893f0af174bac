"""Child processes that last as long as the command does, and rondo-server as one."""

import ctypes
import re
import shutil
import signal
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Thread
from typing import Any

from rondo._terminal import tell

_PR_SET_PDEATHSIG = 1


@contextmanager
def child(
    command: Sequence[str],
    grace: float | None = None,
    **pipes: Any,  # noqa: ANN401
) -> Iterator["subprocess.Popen[str]"]:
    """At the end it is asked to stop, and is killed if it has not within `grace` seconds.

    In a process session of its own, Ctrl-C does not reach it, so children stop in the order that
    their parent chooses. The kernel asks it to stop if its parent is killed.
    """
    prctl = ctypes.CDLL(None).prctl
    process = subprocess.Popen(
        command,
        errors="replace",
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGTERM)),
        **pipes,
    )
    try:
        yield process
    finally:
        process.terminate()
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(grace)
        finally:  # A second signal ends the wait.
            if grace is not None:
                process.kill()
                process.wait()


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[str]"
    address: str


def require_program(program: str) -> None:
    if not shutil.which(program):
        advice = "--server-program takes the path of rondo-server, and --server uses a running one"
        raise FileNotFoundError(f"{program} was not found: {advice}")


def check_architecture(program: str, folder: Path) -> None:
    """Has the server judge `config.json`, which needs no weights. It prints its own reason."""
    require_program(program)
    if subprocess.run([program, f"--checkpoint={folder}", "--check-architecture"]).returncode != 0:
        raise ValueError("this checkpoint cannot be served")


@contextmanager
def serve(program: str, arguments: Sequence[str], *, is_quiet: bool) -> Iterator[Server]:
    """Yields once it serves: on free ports of loopback, unless the arguments say otherwise.

    Args:
        is_quiet: Its log is shown only while it loads, and if it then fails.
    """
    require_program(program)
    command = [program, *arguments]
    given = {argument.partition("=")[0] for argument in arguments}
    command += [f"{flag}=127.0.0.1:0" for flag in {"--listen", "--metrics-listen"} - given]
    unshown: deque[str] = deque(maxlen=10)
    reader = None
    try:
        with child(command, stderr=subprocess.PIPE) as process:
            assert process.stderr
            address = _await_address(process.stderr)
            reader = Thread(target=unshown.extend if is_quiet else _show, args=[process.stderr])
            reader.start()
            yield Server(process, address)
    finally:
        if reader:
            reader.join()
            if process.returncode != 0:
                _show(unshown)


def _show(log: Iterable[str]) -> None:
    for line in log:
        tell(line.rstrip("\n"))


def _await_address(log: Iterable[str]) -> str:
    for line in log:
        _show([line])
        if serving := re.search(r"serving gRPC on ([^,]+),", line):
            return serving[1]
    raise ChildProcessError("the server stopped before it was ready")
