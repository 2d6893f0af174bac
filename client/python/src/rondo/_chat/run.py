"""Joins the checkpoint, a server, a session and the terminal."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from rondo import Client, Credentials, ModelInfo, Session, errors
from rondo._chat.checkpoint import fetch, load_tokenizer
from rondo._chat.conversation import Drawing, take_turn
from rondo._chat.server import serve


def run(flags: Namespace) -> None:
    if flags.server and flags.state_dir:
        raise ValueError("--state-dir is for a server that rondo-chat starts, not for --server")
    if flags.session and not (flags.server or flags.state_dir or flags.download):
        raise ValueError("--session needs --state-dir or --server, or it would end with the chat")
    folder = fetch(flags.checkpoint, flags.revision, weights=flags.download or not flags.server)
    if flags.download:
        print(folder)
        return
    tokenizer = load_tokenizer(folder)
    drawing = Drawing(flags.max_tokens, flags.temperature, flags.top_k, flags.top_p, flags.seed)

    with ExitStack() as stack:
        if flags.server:
            client = Client(flags.server, credentials=_credentials(flags))
        else:
            client = Client(
                stack.enter_context(serve(flags.server_program, folder, flags.state_dir))
            )
        stack.enter_context(client)
        model = client.info().model(flags.model)
        if flags.session:
            session = _resume_or_open(client, model, flags.session)
        else:
            session = stack.enter_context(client.open(model))

        for text in _lines() if flags.prompt is None else [flags.prompt]:
            if not text and session.position == 0 and flags.prompt is None:
                continue
            whole = take_turn(session, tokenizer, text, drawing)
            if not whole and not (flags.prompt is None and sys.stdin.isatty()):
                raise KeyboardInterrupt


def _credentials(flags: Namespace) -> Credentials:
    return Credentials(
        tls=flags.tls,
        ca_file=flags.tls_ca,
        certificate_file=flags.tls_cert,
        key_file=flags.tls_key,
        token=os.environ.get("RONDO_TOKEN") or None,
        token_file=flags.token_file,
    )


def _resume_or_open(client: Client, model: ModelInfo, id: str) -> Session:
    """An expired or lost session is an error, since the user may be counting on its state."""
    try:
        session = client.resume(model, id)
    except (errors.UnknownSessionError, errors.SessionClosedError):
        print(f"opened new session {id!r}", file=sys.stderr)
        return client.open(model, id)
    crash = ", its last save before the server crashed" if session.info().rolled_back else ""
    print(f"session {id!r} goes on from position {session.position}{crash}", file=sys.stderr)
    return session


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.removesuffix("\n") for line in sys.stdin)
        return
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing)
    print("Ctrl-C stops a reply. An empty line goes on with it. Ctrl-D ends.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> ")
    print()
