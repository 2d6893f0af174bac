"""Runs rondo-server on loopback, and rondo-chat."""

import json
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import vectors


def program(name):
    return Path(os.environ["RONDO_SERVER"]).with_name(name)


class Server:
    def __init__(self, *flags, device="cpu"):
        self._flags = ["--device", device, *flags]
        if "--state-dir" not in flags:  # Or it would use the home folder.
            self._flags.append("--no-state-dir")
        # While a socket is bound but not listening, the kernel gives its port to nobody else.
        self._holder = socket.socket()
        self._holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._holder.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._holder.getsockname()[1]}"
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(clean=False)
        self._holder.close()

    def start(self):
        command = [program("rondo-server"), *self._flags]
        command += ["--listen", self.address, "--metrics-listen", "127.0.0.1:0"]
        self._process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        log = ""
        while "serving gRPC on" not in log:
            line = self._process.stderr.readline()
            assert line, f"the server stopped:\n{log}"
            log += line

    def stop(self, clean):
        self._process.terminate() if clean else self._process.kill()
        _, log = self._process.communicate()
        assert not clean or self._process.returncode == 0, log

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


def serve_vectors(folder, names, **limits):
    return serve("--config", write_config(folder, [vectors.model(n) for n in names], **limits))


def language_model(checkpoint):
    return {"name": "lm", "language_model": {"checkpoint": str(checkpoint), "same_bits": True}}


def chat_command(*arguments):
    chat = Path(sys.executable).with_name("rondo-chat")
    return [chat, "--seed", "7", "--server-program", program("rondo-server"), *arguments]


def chat(*arguments, text=""):
    done = subprocess.run(chat_command(*arguments), input=text.encode(), capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()
