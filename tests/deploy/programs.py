"""Runs the real programs that these tests use, each on a loopback address of its own."""

import itertools
import os
import subprocess
import time
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

DEPLOY = Path(__file__).parents[2] / "deploy"

# With an address each, programs keep the ports that the deployment files give them.
_addresses = (f"127.{1 + os.getpid() % 250}.{n // 250}.{1 + n % 250}" for n in itertools.count())


def new_address():
    return next(_addresses)


def attempt(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def get(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def wait_for(condition, what):
    """Returns the first true value of `condition`, which may fail to connect until then."""
    deadline = time.monotonic() + 90
    while True:
        try:
            if value := condition():
                return value
        except OSError:
            pass
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


class Daemon:
    """A process that logs where pytest shows it, and ends with its `with` block."""

    def __init__(self, *command, **options):
        self.process = subprocess.Popen(command, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def wait_for(self, condition):
        def checked():
            assert self.process.poll() is None, f"{self.process.args} stopped"
            return condition()

        return wait_for(checked, self.process.args[0])

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0


def make_certificate(*names):
    """Returns the files of a TLS secret, for a certificate that is its own authority."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    pem = run(*command.split(), "-keyout", "-", "-addext", f"subjectAltName={','.join(names)}")
    start = pem.index("-----BEGIN CERTIFICATE")
    return {"tls.key": pem[:start], "tls.crt": pem[start:], "ca.crt": pem[start:]}
