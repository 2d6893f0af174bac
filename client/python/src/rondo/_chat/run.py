"""Joins the checkpoint, a server, a session and the terminal."""

import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from rondo import Client, Credentials, RetryPolicy, errors
from rondo import _terminal as terminal
from rondo._chat.named_session import NamedSession, default_state_dir
from rondo._chat.screen import ShownConversation
from rondo._server import serve
from rondo.text._checkpoint import (
    check_checkpoint,
    check_tokenizer,
    fetch,
    load_template,
    load_tokenizer,
)
from rondo.text._conversation import Transcript
from rondo.text._history import History
from rondo.text._prompter import Prompter

_SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "seed")
_KEYS = """\
Ctrl-C stops a reply. An empty line goes on with it. Ctrl-D ends.
/regenerate samples the last reply again, and /edit TEXT replaces your last message."""


def run(flags: Namespace) -> None:
    _check(flags)
    terminal.set_up_streams()
    warnings.showwarning = lambda message, *_, **__: terminal.tell(f"warning: {message}")
    if flags.download:
        terminal.show_path(fetch(flags.checkpoint, flags.revision, weights=True))
        return
    check = partial(check_checkpoint, None if flags.server else flags.server_program)
    folder = fetch(flags.checkpoint, flags.revision, weights=not flags.server, check=check)
    tokenizer = load_tokenizer(folder)
    template = None if flags.raw else load_template(folder, {})
    if flags.system is not None and not template:
        raise ValueError("--system needs a checkpoint with a chat template, and no --raw")

    if flags.session and not (flags.server or flags.state_dir):
        flags.state_dir = str(default_state_dir(flags.session))

    with ExitStack() as stack:
        client = _connect(flags, folder, stack)
        model = client.info().model(flags.model)
        check_tokenizer(folder, tokenizer, model)
        named = None
        if flags.session:
            server_key = [flags.server or str(Path(flags.state_dir).resolve()), flags.model or ""]
            named = NamedSession(client, model, flags.session, server_key, reopen=flags.reopen)
        history = named or History(client, client.open(model))
        stack.callback(history.close)
        prompter = Prompter(tokenizer, template, model, named.known_tail if named else None)
        opening = Transcript.opening(None if history.unknown_tokens else flags.system)
        transcript = (named and named.transcript) or opening
        if flags.system is not None and ("system", flags.system) not in transcript.messages[:1]:
            terminal.tell("warning: --system has no effect on a conversation that has begun")
        conversation = ShownConversation(history, prompter, transcript)
        # A later run can still finish a named session's last character.
        stack.callback(conversation.end_line if named else conversation.end_reply)
        _Turns(flags, conversation, named).take_all()


def _check(flags: Namespace) -> None:
    # An unset variable in a script must not quietly lose the conversation.
    for flag in ("session", "state_dir", "server"):
        if getattr(flags, flag) == "":
            raise ValueError(f"--{flag.replace('_', '-')} is empty")
    if flags.server and flags.state_dir:
        raise ValueError("--state-dir is for a server that rondo-chat starts, not for --server")
    for flag in ("reopen", "regenerate", "edit"):
        if getattr(flags, flag) not in (None, False) and not flags.session:
            raise ValueError(f"--{flag} needs --session")


def _connect(flags: Namespace, folder: Path, stack: ExitStack) -> Client:
    if not flags.server:
        arguments = ["--checkpoint", str(folder)]
        arguments += ["--state-dir", flags.state_dir] if flags.state_dir else []
        server = stack.enter_context(serve(flags.server_program, arguments, is_quiet=True))
        return stack.enter_context(Client(server.address))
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
        seconds = RetryPolicy().timeout
        terminal.tell(f"waiting up to {seconds:g} s for the server at {flags.server}: {error}")
        client.wait_until_ready(seconds)
    return client


class _Turns:
    """Takes the turns that the flags or standard input ask for."""

    def __init__(
        self, flags: Namespace, conversation: ShownConversation, named: NamedSession | None
    ) -> None:
        self._flags = flags
        self._conversation = conversation
        self._named = named
        self._is_interactive = False
        self._regenerations = count(1)

    def take_all(self) -> None:
        flags, conversation = self._flags, self._conversation
        if flags.regenerate:
            self._take(conversation.regenerate)
        elif flags.edit is not None:
            self._take(partial(conversation.edit, flags.edit))
        elif flags.prompt is not None:
            self._take_text(flags.prompt)
        else:
            self._is_interactive = sys.stdin.isatty()
            for line in terminal.lines(_KEYS):
                if not (self._is_interactive and self._take_command(line)):
                    self._take_text(line)

    def _take_command(self, line: str) -> bool:
        """False if the line is no command."""
        conversation = self._conversation
        command, _, text = line.partition(" ")
        if command not in ("/edit", "/help", "/regenerate"):
            return False
        if command == "/help":
            terminal.tell(_KEYS)
        elif len(conversation.messages) < 2:
            terminal.tell("there is no turn to take again")
        elif command == "/regenerate":
            # The same seed would only sample the same reply.
            self._take(conversation.regenerate, seed_offset=next(self._regenerations))
        elif text:
            self._take(partial(conversation.edit, text))
        else:
            terminal.tell("write the new message after /edit")
        return True

    def _take_text(self, text: str) -> None:
        conversation = self._conversation
        is_new = conversation.session.position == 0
        if text or (self._flags.prompt == "" and is_new):
            self._take(partial(conversation.say, text))
        elif conversation.can_go_on:
            self._take(conversation.go_on, is_same_reply=True)
        elif not is_new:
            terminal.tell("the last reply is complete")

    def _take(
        self, generate: Callable[..., str], *, is_same_reply: bool = False, seed_offset: int = 0
    ) -> None:
        """Raises if the chat should end. At a terminal, the user can go on after most things."""
        flags, conversation = self._flags, self._conversation
        limit = conversation.session.model.max_context_tokens
        settings = {name: getattr(flags, name) for name in _SETTINGS}
        if seed_offset and flags.seed is not None:
            settings["seed"] = (flags.seed + seed_offset) % 2**64
        if not is_same_reply:
            conversation.end_reply()
        conversation.finish = None
        with terminal.interrupt_caught() as interrupted:
            try:
                conversation.show_reply(
                    partial(generate, **settings, show_progress=True, should_stop=interrupted)
                )
            except errors.CancelledError:
                terminal.tell("the turn was stopped, and the conversation is as it was")
            except errors.ContextFullError:
                position = conversation.session.position
                used = f"the conversation has {position} of its {limit} tokens"
                complaint = f"the context is too full for this turn: {used}"
                if is_same_reply or not (self._is_interactive and position < limit):
                    raise ValueError(complaint) from None
                terminal.tell(f"{complaint}. Write less, or start a new conversation")
            if self._named:
                self._named.save(*conversation.record)
        if conversation.finish == "context_full":
            conversation.end_reply()
            raise ValueError(
                f"the context is full: the model takes {limit} tokens. Start a new conversation"
            )
        if self._is_interactive:
            conversation.end_line()
        elif interrupted():
            raise KeyboardInterrupt
