"""SMG, as a child process."""

import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPResponse
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from rondo._serve.fields import fields_by_path
from rondo._serve.listener import Address
from rondo._serve.middleware import middleware_source
from rondo._serve.template import adapt, shows_tools
from rondo._server import child
from rondo.text._template import ChatTemplate

_GRACE_SECONDS = 10  # For requests in progress, at a stop.
_A_YEAR = 365 * 24 * 3600


@dataclass(frozen=True)
class Gateway:
    checkpoint: Path
    template: ChatTemplate | None
    servers: Sequence[str]
    parser: str
    address: Address
    metrics_address: Address
    api_keys: Sequence[str]
    # Only this process learns it, so nobody can register a worker or load a tokenizer.
    _admin_key: str = field(default_factory=lambda: secrets.token_hex(32), repr=False)
    # SMG skips a middleware that fails or takes over a second. So SMG knows each key only with this
    # suffix, which the middleware adds, and refuses a request that the middleware has not checked.
    _key_suffix: str = field(default_factory=lambda: secrets.token_hex(16), repr=False)

    @contextmanager
    def running(self) -> Iterator["subprocess.Popen[str]"]:
        # A request may name an MCP server for SMG to call. The middleware refuses it, and in case
        # a request gets round its rules, no such call gets past a bad proxy.
        no_mcp = {"MCP_HTTP_PROXY": "://", "MCP_HTTPS_PROXY": "://", "MCP_NO_PROXY": ""}
        with (
            tempfile.TemporaryDirectory() as folder,
            child(
                [sys.executable, str(Path(__file__).with_name("smg_main.py"))],
                grace=_GRACE_SECONDS + 5,
                stdin=subprocess.PIPE,
                stdout=sys.stderr,
                env=os.environ | no_mcp,
            ) as process,
        ):
            flags = self._flags()
            if self.template:
                # As JSON, since SMG would trim a .jinja file, and make each \n in it a newline.
                path = Path(folder) / "chat_template.json"
                path.write_text(json.dumps({"chat_template": adapt(self.template, self.parser)}))
                flags.append(f"--chat-template={path}")
            assert process.stdin
            with process.stdin:  # On a command line, every user of the host could read the keys.
                json.dump(flags, process.stdin)
            yield process

    def is_listening(self) -> bool:
        with suppress(OSError), self._open("/liveness"):
            return True
        return False

    def start_serving(self) -> None:
        """The gateway must be listening, since SMG takes a middleware only over HTTP."""
        apis = fields_by_path(shows_tools(self.template))
        # SMG reads a module only under this suffix, and not under /root or /dev.
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            path = Path(folder) / "rondo.wasm"
            path.write_text(middleware_source(apis, self._key_suffix, bool(self.api_keys)))
            module = {"name": path.stem, "file_path": str(path), "module_type": "Middleware"}
            modules = [module | {"attach_points": [{"Middleware": "OnRequest"}]}]
            self._add("/wasm", {"modules": modules}, "its middleware")
        for server in dict.fromkeys(self.servers):
            self._add("/workers", {"url": f"grpc://{server}"}, f"the server {server}")

    def served_models(self) -> list[str]:
        """None until it has a server and has loaded the tokenizer."""
        with suppress(OSError), self._open("/readiness"), self._open("/v1/models") as response:
            return [model["id"] for model in json.load(response)["data"]]
        return []

    def _add(self, path: str, body: object, what: str) -> None:
        try:
            self._open(path, json.dumps(body).encode()).close()
        except HTTPError as error:
            with error:
                raise OSError(f"the gateway refused {what}: {error.read()!r}") from None

    def _open(self, path: str, body: bytes | None = None) -> HTTPResponse:
        """A call with a body is the administrator's."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self._admin_key}"}
        request = Request(f"http://{self.address.to_call()}{path}", body, headers if body else {})
        response: HTTPResponse = build_opener(ProxyHandler({})).open(request, timeout=60)
        return response

    def _flags(self) -> list[str]:
        values = {
            "host": self.address.ip,
            "port": self.address.port,
            "prometheus-host": self.metrics_address.ip,
            "prometheus-port": self.metrics_address.port,
            "model-path": self.checkpoint.absolute(),
            "parser": "symphony",
            "tool-call-parser": self.parser,
            "policy": "cache_aware",
            "control-plane-api-keys": f"launcher:launcher:admin:{self._admin_key}",
            "mm-allowed-media-domains": "none.invalid",  # No model here takes images.
            # A replica may first appear long after the gateway, and may come and go.
            "worker-startup-timeout-secs": _A_YEAR,
            "worker-startup-check-interval": 2,
            "health-check-interval-secs": 2,
            "shutdown-grace-period-secs": _GRACE_SECONDS,
            "log-level": "error",  # Its warnings are about features that are not in use.
        }
        flags = [f"--{name}={value}" for name, value in values.items()]
        # Each key is a tenant, which cannot read another's stored responses.
        for number, key in enumerate(self.api_keys or [""]):
            flags.append(f"--tenant-api-key=key{number}:{key}{self._key_suffix}")
        # Without --enable-igw, an SMG that starts with no workers speaks only HTTP to later ones.
        return [*flags, "--enable-igw", "--enable-wasm", "--disable-load-monitoring"]
