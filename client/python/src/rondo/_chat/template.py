"""A checkpoint's chat template, applied to one turn at a time."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rondo._ledger import new_id


class ChatTemplate:
    """Renders in a sandbox, with the names that transformers gives to templates."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        try:
            self._template = environment.from_string(source, {**special_tokens, **names})
        except TemplateError as error:
            raise _failure(error) from None
        self.eos_token = special_tokens.get("eos_token")

    def first_turn(self, text: str, system: str | None) -> str:
        """From the start of the conversation to that of the first reply."""
        opening = [] if system is None else [("system", system)]
        return self._render([*opening, ("user", text)])

    def next_turn(self, text: str) -> str:
        """From the end of one reply's text to the start of the next reply.

        The session already holds the earlier turns, so placeholders stand for them.
        """
        reply = new_id()
        whole = self._render([("user", "Hello"), ("assistant", reply), ("user", text)])
        if reply not in whole:
            raise _failure("it leaves out earlier replies")
        return whole.rpartition(reply)[2]

    def _render(self, turns: list[tuple[str, str]]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns]
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _failure(error) from None


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:  # noqa: ANN401
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _failure(cause: object) -> ValueError:
    return ValueError(f"the chat template cannot be used: {cause}. --raw does without it")
