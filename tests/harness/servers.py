"""Runs rondo-server on loopback, and rondo-chat."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import vectors
from processes import PATIENCE_SECONDS, Process, reserved_address, scrape

# The greatest max_generate_tokens, for servers whose generations a test interrupts. A small model
# can draw the default's worth of tokens in about a second.
MOST_GENERATE_TOKENS = 1 << 18


def program(name):
    return Path(os.environ["RONDO_SERVER"]).with_name(name)


def write_random_checkpoint(folder, *flags):
    subprocess.run([program("rondo-random-checkpoint"), folder, *flags], check=True)
    return folder


class ServerProcess(Process):
    """One run of rondo-server."""

    def ready(self):
        serving = self.await_log(r"serving gRPC on ([^,]+), metrics on ([\d.]+:\d+)\D")
        self.address, self._metrics_address = serving.groups()
        return self

    def metric(self, name):
        """The value of one series. For a name without labels, the sum of all its series."""
        series = scrape(self._metrics_address).items()
        values = [value for key, value in series if name in (key, key.partition("{")[0])]
        assert values, f"the server has no series {name}"
        return sum(values)


class Server:
    """A server that keeps its address across restarts. `process` is its current run."""

    def __init__(self, *flags, device="cpu"):
        self._flags = ["--device", device, "--metrics-listen", "127.0.0.1:0", *flags]
        if "--state-dir" not in flags:  # Or it would use the home folder.
            self._flags.append("--no-state-dir")

    def __enter__(self):
        with ExitStack() as self._cleanup:
            self.address = self._cleanup.enter_context(reserved_address())
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def start(self):
        process = ServerProcess(program("rondo-server"), *self._flags, "--listen", self.address)
        self.process = self._cleanup.enter_context(process).ready()

    def stop(self, clean):
        self.process.stop() if clean else self.process.kill()

    def restart(self, clean):
        self.stop(clean)
        self.start()


@contextmanager
def serve(*flags, device="cpu"):
    """Yields the address of a new server."""
    with Server(*flags, device=device) as server:
        yield server.address


def write_config(folder, models, **limits):
    config = folder / "config.json"
    config.write_text(json.dumps({"models": models, "limits": limits}))
    return config


def write_identities(folder, identities):
    file = folder / "identities.json"
    file.write_text(json.dumps({"identities": identities}))
    return file


def serve_vectors(folder, names, **limits):
    return serve("--config", write_config(folder, [vectors.model(n) for n in names], **limits))


def language_model(checkpoint):
    return {"name": "lm", "language_model": {"checkpoint": str(checkpoint), "same_bits": True}}


def chat_command(*arguments):
    chat = Path(sys.executable).with_name("rondo-chat")
    return [chat, "--seed", "7", "--server-program", program("rondo-server"), *arguments]


def chat(*arguments, text=""):
    done = subprocess.run(
        chat_command(*arguments), input=text.encode(), capture_output=True, timeout=PATIENCE_SECONDS
    )
    return done.returncode, done.stdout.decode(), done.stderr.decode()
