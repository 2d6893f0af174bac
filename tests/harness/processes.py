"""Processes, ports and waiting, for every Python suite. It needs only the standard library."""

import itertools
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, build_opener

PATIENCE_SECONDS = 120  # The timeout of every wait. It only turns a hang into a failure.

_hosts = (f"127.{1 + os.getpid() % 250}.{n // 250}.{1 + n % 250}" for n in itertools.count())


def wait_for(condition):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false: {condition}"
        time.sleep(0.02)
    return value


@contextmanager
def reserved_address():
    """Yields a HOST:PORT on loopback that refuses connections until a server is told to use it.

    While a socket is bound but not listening, the kernel will not hand its port to another socket
    that asks for any free port.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


def new_host():
    """A loopback IP address of its own, for a program whose ports a deployment file has fixed."""
    return next(_hosts)


def get(url):
    """Returns the text at a URL, or of the answer to a `Request`. It uses no proxy."""
    with build_opener(ProxyHandler({})).open(url, timeout=PATIENCE_SECONDS) as response:
        return response.read().decode()


def scrape(address):
    """Returns the value of each Prometheus series, by its name with its labels."""
    lines = get(f"http://{address}/metrics").splitlines()
    return {k: float(v) for k, v in (line.rsplit(" ", 1) for line in lines if line[:1].isalpha())}


class Process(subprocess.Popen):
    """It is killed when its `with` block ends. pytest then shows its log if the test failed."""

    def __init__(self, *command, **options):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by __exit__)
        pipes = {"stdout": self._log, "stderr": self._log}
        super().__init__(list(map(str, command)), **pipes | options)

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)
        print(self.log, end="", file=sys.stderr)
        self._log.close()

    @property
    def log(self):
        file = self._log.fileno()  # The process shares its offset, so the read must not move it.
        return os.pread(file, os.fstat(file).st_size, 0).decode(errors="replace")

    def wait_for(self, condition):
        """Fails at once if the process ends. Until then, `condition` may fail to connect."""

        def checked():
            has_ended = self.poll() is not None
            with suppress(OSError):
                if value := condition():
                    return value
            assert not has_ended, f"{self.args[0]} has stopped:\n{self.log}"
            return None

        return wait_for(checked)

    def await_log(self, pattern):
        return self.wait_for(lambda: re.search(pattern, self.log))

    def exit_code(self):
        return self.wait(PATIENCE_SECONDS)

    def kill(self):
        """Unlike Popen's, it waits for the end."""
        super().kill()
        self.wait()

    def stop(self):
        self.terminate()
        assert self.exit_code() == 0, self.log
