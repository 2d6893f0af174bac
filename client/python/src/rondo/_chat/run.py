"""Joins the checkpoint, a server, a session and the terminal."""

import os
import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from rondo import Client, Credentials, RetryPolicy, Session, errors
from rondo._chat import terminal
from rondo._chat.checkpoint import check_tokenizer, fetch, load_template, load_tokenizer
from rondo._chat.conversation import Conversation, Drawing
from rondo._chat.named_session import NamedSession, default_state_dir
from rondo._chat.server import serve


def run(flags: Namespace) -> None:
    _check(flags)
    terminal.set_up_streams()
    folder = fetch(flags.checkpoint, flags.revision, weights=flags.download or not flags.server)
    if flags.download:
        terminal.show_path(folder)
        return
    tokenizer = load_tokenizer(folder)
    template = None if flags.raw else load_template(folder)
    if flags.system is not None and not template:
        raise ValueError("--system needs a checkpoint with a chat template, and no --raw")
    drawing = Drawing(flags.max_tokens, flags.temperature, flags.top_k, flags.top_p, flags.seed)

    if flags.session and not (flags.server or flags.state_dir):
        flags.state_dir = str(default_state_dir(flags.session))

    with ExitStack() as stack:
        client = _connect(flags, folder, stack)
        model = client.info().model(flags.model)
        check_tokenizer(folder, tokenizer, model)
        named = None
        if flags.session:
            place = [flags.server or str(Path(flags.state_dir).resolve()), flags.model or ""]
            named = NamedSession(client, model, flags.session, place, reopen=flags.reopen)
        session = named.session if named else stack.enter_context(client.open(model))
        tail = named.tail if named else []
        conversation = Conversation(session, tail, tokenizer, template, flags.system, drawing)
        # A later run can still finish a named session's last character.
        stack.callback(conversation.end_line if named else conversation.end_reply)

        interactive = flags.prompt is None and sys.stdin.isatty()
        for text in terminal.lines() if flags.prompt is None else [flags.prompt]:
            if text or conversation.can_go_on or (flags.prompt == "" and not session.position):
                _take_turn(conversation, session, named, text, interactive)
            elif session.position:
                terminal.tell("the last reply is complete")


def _check(flags: Namespace) -> None:
    if flags.server and flags.state_dir:
        raise ValueError("--state-dir is for a server that rondo-chat starts, not for --server")
    if flags.reopen and not flags.session:
        raise ValueError("--reopen needs --session")


def _connect(flags: Namespace, folder: Path, stack: ExitStack) -> Client:
    if not flags.server:
        address = stack.enter_context(serve(flags.server_program, folder, flags.state_dir))
        return stack.enter_context(Client(address))
    credentials = Credentials(
        tls=flags.tls,
        ca_file=flags.tls_ca,
        certificate_file=flags.tls_cert,
        key_file=flags.tls_key,
        token=os.environ.get("RONDO_TOKEN") or None,
        token_file=flags.token_file,
    )
    client = stack.enter_context(Client(flags.server, credentials=credentials))
    try:
        client.wait_until_ready(0)
    except errors.TransportError as error:  # It listens only once its weights are loaded.
        patience = RetryPolicy().timeout
        terminal.tell(f"waiting up to {patience:g} s for the server at {flags.server}: {error}")
        client.wait_until_ready(patience)
    return client


def _take_turn(
    conversation: Conversation,
    session: Session,
    named: NamedSession | None,
    text: str,
    interactive: bool,
) -> None:
    """Raises if the chat should end. At a terminal, the user can go on after most things."""
    limit = session.model.max_context_tokens
    finish = None
    with terminal.interrupt_caught() as interrupted:
        try:
            finish = conversation.take_turn(text, interrupted)
        except errors.CancelledError:
            terminal.tell(f"the prompt was stopped at position {session.position}")
        except errors.ContextFullError:
            used = f"the conversation has {session.position} of its {limit} tokens"
            complaint = f"the context is too full for this turn: {used}"
            if not (interactive and text and session.position < limit):
                raise ValueError(complaint) from None
            terminal.tell(f"{complaint}. Write less, or start a new conversation")
        if named:
            named.save(conversation.tail)
    if finish == "context_full":
        conversation.end_reply()
        raise ValueError(
            f"the context is full: the model takes {limit} tokens. Start a new conversation"
        )
    if interactive:
        conversation.end_line()
    elif interrupted():
        raise KeyboardInterrupt
