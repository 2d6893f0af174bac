"""A server that lasts as long as the chat does."""

import re
import shutil
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

from rondo._chat.terminal import tell


@contextmanager
def serve(program: str, checkpoint: Path, state_dir: str | None) -> Iterator[str]:
    """Yields its address, on loopback. Its log is shown while it loads, and if it then fails."""
    if not shutil.which(program):
        raise FileNotFoundError(f"{program} was not found: give --server-program or --server")
    command = [program, "--checkpoint", str(checkpoint)]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    command += ["--state-dir", state_dir] if state_dir else []
    # In a process session of its own, Ctrl-C does not reach it.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, errors="replace", start_new_session=True
    ) as server:
        assert server.stderr
        last_lines: deque[str] = deque(maxlen=10)
        reader = Thread(target=last_lines.extend, args=[server.stderr], daemon=True)
        try:
            address = _await_address(server.stderr)
            reader.start()
            yield address
        finally:
            server.terminate()
            if server.wait() != 0 and reader.ident:
                reader.join()
                tell("".join(last_lines).rstrip("\n"))


def _await_address(log: Iterable[str]) -> str:
    for line in log:
        tell(line.rstrip("\n"))
        if serving := re.search(r"serving gRPC on ([^,]+),", line):
            return serving[1]
    raise ChildProcessError("the server stopped before it was ready")
