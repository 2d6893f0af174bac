"""Joins the checkpoint, a server and the gateway."""

import math
import re
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TypeVar

from rondo import _terminal as terminal
from rondo._serve.gateway import Gateway
from rondo._serve.listener import read_keys, reserve, resolve
from rondo._serve.parsers import choose_parser
from rondo._serve.template import shows_tools
from rondo._server import require_program, serve
from rondo.text._checkpoint import check_checkpoint, fetch, load_template
from rondo.text._template import ChatTemplate

_START_SECONDS = 120  # For the gateway, once its own server is up.
_POLL_SECONDS = 0.1

_T = TypeVar("_T")


def run(flags: Namespace) -> None:
    """Ends only by an exception. All that can fail quickly comes before the download."""
    if flags.server and (flags.name is not None or flags.server_flags):
        raise ValueError("--name and the flags after -- are for a server that rondo-serve starts")
    if re.search(r"--log-level[ =](warning|error)", " ".join(flags.server_flags)):
        raise ValueError("--log-level must be info or debug: the server's log tells its address")
    keys = [] if flags.api_key_file is None else read_keys(Path(flags.api_key_file))
    address = resolve(flags.host, flags.port)
    if not (keys or address.ip.is_loopback):
        raise ValueError(f"--host {flags.host} is not loopback, so it needs --api-key-file")
    with reserve(address):
        pass  # A port that is taken is reported before the download.
    if not flags.server:
        require_program(flags.server_program)
    check = partial(check_checkpoint, None if flags.server else flags.server_program)
    folder = fetch(flags.checkpoint, flags.revision, weights=not flags.server, check=check)
    template = load_template(folder, {})
    parser = flags.parser or choose_parser(template.source if template else "")
    terminal.tell(_describe(template, parser))

    with ExitStack() as stack:  # The gateway stops first, so that its requests can finish.
        children = {}
        servers = flags.server
        if not servers:
            arguments = [f"--checkpoint={folder}", *flags.server_flags]
            arguments += [] if flags.name is None else ["--name", flags.name]
            server = stack.enter_context(serve(flags.server_program, arguments, is_quiet=False))
            children["server"], servers = server.process, [server.address]
        # SMG cannot do without metrics.
        metrics = resolve(
            flags.host if flags.metrics_port else "127.0.0.1", flags.metrics_port or 0
        )
        address, metrics = (stack.enter_context(reserve(each)) for each in (address, metrics))
        gateway = Gateway(folder, template, servers, parser, address, metrics, keys)
        children["gateway"] = stack.enter_context(gateway.running())
        _await(gateway.is_listening, children, _START_SECONDS)
        gateway.start_serving()
        if flags.server:  # It may take any time to load.
            terminal.tell(f"waiting for a server at {', '.join(servers)}")
        seconds = math.inf if flags.server else _START_SECONDS
        models = _await(gateway.served_models, children, seconds)
        terminal.show(f"Serving {', '.join(models)} at http://{gateway.address}/v1\n")
        while True:
            _require_running(children)
            time.sleep(_POLL_SECONDS)


def _describe(template: ChatTemplate | None, parser: str) -> str:
    if not template:
        return "the checkpoint has no chat template, so only /v1/completions will work"
    unseen = ". The chat template shows no tools, so a call must be forced"
    parsing = f"tool calls and reasoning are read by SMG's parser {parser}"
    return parsing if shows_tools(template) else parsing + unseen


def _await(
    condition: Callable[[], _T], children: Mapping[str, "subprocess.Popen[str]"], seconds: float
) -> _T:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        _require_running(children)
        if time.monotonic() > deadline:
            raise TimeoutError(f"the gateway was not ready within {seconds} s")
        time.sleep(_POLL_SECONDS)
    return value


def _require_running(children: Mapping[str, "subprocess.Popen[str]"]) -> None:
    for name, process in children.items():
        if (code := process.poll()) is not None:
            cause = f"signal {-code}" if code < 0 else f"exit code {code}"
            raise ChildProcessError(f"the {name} stopped, with {cause}")
