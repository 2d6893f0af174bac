"""Runs an image as its own metadata says. tools/test_image.sh calls it, in an empty network."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from processes import Process
from programs import complete, write_checkpoint

TOKEN = "token-of-the-image-test"


def buildah(*arguments):
    return subprocess.check_output(["buildah", *arguments], text=True).strip()


class Container:
    def __init__(self, image):
        self.config = json.loads(buildah("inspect", "--type=image", image))["Docker"]["config"]
        self.name = buildah("from", "--pull-never", image)
        self.root = Path(buildah("mount", self.name))

    def run(self, *command):
        return buildah("run", self.name, "--", *command)

    def rondo(self, arguments):
        return self.run("env", f"RONDO_TOKEN={TOKEN}", "rondo", *arguments.split())

    def is_healthy(self):
        _, *command = self.config["Healthcheck"]["Test"]
        check = subprocess.run(["buildah", "run", self.name, "--", *command], capture_output=True)
        return check.returncode == 0

    @contextmanager
    def serving(self, *flags, ready_line="serving gRPC"):
        # The shell tells the server's process id, so that the signal goes where an engine sends it.
        command = ["buildah", "run", self.name, "--", "sh", "-c", 'echo $$ >&2 && exec "$@"', "sh"]
        command += [*self.config["Entrypoint"], *flags]
        with Process(*command) as server:
            pid = int(server.await_log(r"\A(\d+)\n")[1])
            try:
                server.await_log(ready_line)
                yield
            finally:
                if server.poll() is None:
                    os.kill(pid, signal.SIGTERM)
            assert server.exit_code() == 0, server.log


def check_contents(container, target):
    assert container.run("id", "-u") == "10001"
    tools = re.compile(r"(.*-)?(cc|gcc|c\+\+|g\+\+|ld|nvcc|cmake|make|ninja|python3?|micromamba)")
    assert not [path for path in container.root.glob("**/bin/*") if tools.fullmatch(path.name)]
    assert not (container.root / "src").exists()
    libraries = container.run("sh", "-c", "ldd /opt/rondo/bin/*")
    assert "/opt/rondo/bin/../lib/libgrpc" in libraries and "not found" not in libraries, libraries
    if target == "gpu":
        assert "/opt/rondo/bin/../lib/libcublasLt" in libraries, libraries


def check_service(container):
    identities = {"identities": [{"name": "test", "tokens": [TOKEN]}]}
    (container.root / "etc/identities.json").write_text(json.dumps(identities))
    append = "append --model example-kda --session a --input /tmp/in --output /tmp/out"

    assert not container.is_healthy()
    with container.serving("--identities", "/etc/identities.json"):
        assert container.is_healthy()
        container.rondo("sample --model example-kda --tokens 100 --output /tmp/in")
        print(container.rondo(append))
    with container.serving("--identities", "/etc/identities.json"):
        print(container.rondo(f"{append} --position 100"))


def check_gateway(container):
    assert container.run("id", "-u") == "10001"
    checkpoint = container.root / "srv/model"
    write_checkpoint(checkpoint)
    (container.root / "etc/keys").write_text(TOKEN)
    flags = "/srv/model", "--server=127.0.0.1:50051", "--api-key-file=/etc/keys"
    with container.serving(*flags, ready_line="waiting for a server"):
        assert not container.is_healthy()
        with Process(
            "rondo-server", "--checkpoint", checkpoint, "--name=chat", "--no-state-dir"
        ) as server:
            server.wait_for(container.is_healthy)
            assert complete("127.0.0.1:8000", TOKEN, "hello")["completion_tokens"] == 3


if __name__ == "__main__":
    subprocess.check_call(["ip", "link", "set", "lo", "up"])
    image, target = sys.argv[1:]
    container = Container(image)
    if target == "gateway":
        check_gateway(container)
    else:
        check_contents(container, target)
        check_service(container)
    size = container.run("du", "--summarize", "--human-readable", "/opt/rondo").split()[0]
    print(f"The {target} image adds {size} to its base, and serves.")
