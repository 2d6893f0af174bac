"""A checkpoint's chat template."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from rondo._tracker import new_id


class Message(NamedTuple):
    role: str  # "system", "user" or "assistant".
    content: str


class ChatTemplate:
    """Renders in a sandbox, with the names that transformers gives to templates."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], variables: Mapping[str, object]
    ) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        try:
            self._template = environment.from_string(source, {**special_tokens, **names})
        except TemplateError as error:
            raise _failure(error) from None
        self._variables = {"tools": None, "documents": None, **variables}
        self.source = source
        self.eos_token = special_tokens.get("eos_token")

    def render(self, messages: Sequence[Message]) -> str:
        """From the start of the conversation to that of the next reply."""
        try:
            return self._template.render(
                self._variables,
                messages=[message._asdict() for message in messages],
                add_generation_prompt=True,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise _failure(error) from None

    def render_continuation(self, messages: Sequence[Message]) -> str:
        """The same from the end of a reply's text. Placeholders stand for the unknown turns."""
        reply = new_id()
        whole = self.render([Message("user", "Hello"), Message("assistant", reply), *messages])
        if reply not in whole:
            raise _failure("it leaves out earlier replies")
        return whole.rpartition(reply)[2]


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
    return ValueError(f"the chat template cannot be used: {cause}. A raw chat does without it")
