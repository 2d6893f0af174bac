"""Runs rondo-server on loopback."""

import json
import os
import re
import subprocess
from contextlib import contextmanager

import vectors


@contextmanager
def serve(*flags):
    """Yields the address of a new server."""
    command = [os.environ["RONDO_SERVER"], "--device", "cpu", *flags]
    command += ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (serving := re.search(r"serving gRPC on ([^,]+),", log)):
                line = server.stderr.readline()
                assert line, f"the server stopped:\n{log}"
                log += line
            yield serving[1]
        finally:
            server.kill()


def serve_vectors(folder, names, **limits):
    config = folder / "config.json"
    config.write_text(json.dumps({"models": [vectors.model(n) for n in names], "limits": limits}))
    return serve("--config", config)
