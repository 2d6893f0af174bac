"""Compiles a description of requests' fields into the tables of rules that middleware.wat applies.

Each kind of JSON object has a table. A rule fits a field whose text, without white space, starts
with the rule's prefix, such as `"type":"function"`. The first rule that fits gives the verdict.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

_FIRST_ADDRESS = 512  # Of the tables, in the middleware's memory.

# SMG replays a chain of responses only for its last 100, and only as far back as it still has them,
# with no error. So a request that continues a chain gets this user's message at the start of its
# input. A replay that starts with one has lost its beginning, and the chat template refuses it.
CONTINUATION_MARKER = "[rondo-serve: this input continues an earlier response]"


class Verdict(IntEnum):
    """The numbers are those that middleware.wat tests for."""

    PASS = 0
    REFUSE = 1
    DESCEND = 2  # Another table applies to the object, or to each object of the list.
    CARRY = 3  # The field is copied into the request's id.
    SHORTEN_SEED = 4
    MAKES_CHOICE = 5
    # Refused unless some field makes a choice. The next rule that fits applies too.
    NEEDS_CHOICE = 6
    CONTINUES = 7  # The request's input gets the CONTINUATION_MARKER.


# A prefix, a verdict, and the table to descend to or a refusal's message. In a message, % stands
# for the text that follows the prefix, up to the next quote.
_Rule = tuple[str, Verdict, "str | Sequence[_Rule]"]


@dataclass(frozen=True, kw_only=True)
class Fields:
    """What becomes of the fields of one kind of object. A null always passes."""

    passed: str = ""
    """Names that pass with any value."""
    only: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """Names that pass only with one of these values."""
    instead: Mapping[str, str] = field(default_factory=dict)
    """Names that are otherwise refused, and what the refusal suggests."""
    inner: Mapping[str, "Fields"] = field(default_factory=dict)
    """For a name whose value may be an object or a list of objects. Any other value passes."""
    special: Mapping[str, Verdict] = field(default_factory=dict)
    """By prefix. These come first."""
    others_pass: bool = False


def middleware_source(apis: Mapping[str, Fields], key_suffix: str, needs_key: bool) -> str:
    """`apis` is by the start of a request's path. A request for any other path is a 404.

    SMG gets each request's key with `key_suffix`, 32 hex digits, added. Without `needs_key` it gets
    the suffix alone.
    """
    tables = bytearray()

    def add_table(rules: Sequence[_Rule]) -> int:
        table = b""
        for prefix, verdict, operand in rules:
            data = operand.encode() if isinstance(operand, str) else _u32(add_table(operand))
            table += _sized(prefix.encode()) + bytes([verdict]) + _sized(data)
        if table not in tables:
            tables.extend(table)
        return _FIRST_ADDRESS + tables.index(table)

    paths = [(path, Verdict.DESCEND, list(_rules(fields, path))) for path, fields in apis.items()]
    root = add_table([*paths, ("", Verdict.REFUSE, "")])
    marked_input = f'"input":[{{"role":"user","content":"{CONTINUATION_MARKER}"}},{{'
    source = Path(__file__).with_name("middleware.wat").read_text().replace("PATHS", str(root))
    source = source.replace("KEY_SUFFIX", key_suffix).replace("NEEDS_KEY", str(int(needs_key)))
    source = source.replace("MARKED_INPUT", _escaped(_sized(marked_input.encode())))
    return source.replace("TABLES", _escaped(tables))


def _rules(fields: Fields, path: str, parents: str = "") -> Iterator[_Rule]:
    def refusal(name: str, subject: str) -> str:
        advice = f": use {fields.instead[name]}" if name in fields.instead else f" in {path}"
        return f"{parents}{subject} is not supported{advice}"

    for prefix, verdict in fields.special.items():
        name = prefix.split('"')[1]
        yield prefix, verdict, refusal(name, name) if verdict is Verdict.NEEDS_CHOICE else ""
    for name, inner in fields.inner.items():
        table = list(_rules(inner, path, f"{parents}{name}."))
        yield f'"{name}":{{', Verdict.DESCEND, table
        yield f'"{name}":[', Verdict.DESCEND, table
    for name in [*fields.passed.split(), *fields.inner]:
        yield f'"{name}":', Verdict.PASS, ""
    for name, values in fields.only.items():
        for value in values:
            text = json.dumps(value, separators=(",", ":"))
            for end in ",}":  # Without it, 1 would fit 10.
                yield f'"{name}":{text}{end}', Verdict.PASS, ""
    if "type" in fields.only:
        yield '"type":"', Verdict.REFUSE, refusal("type", "type '%'")
    for name in {**fields.only, **fields.instead}:
        yield f'"{name}":', Verdict.REFUSE, refusal(name, name)
    if not fields.others_pass:
        yield '"', Verdict.REFUSE, refusal("", "%")
    yield "", Verdict.PASS, ""


def _escaped(data: bytes | bytearray) -> str:
    return "".join(f"\\{byte:02x}" for byte in data)


def _sized(data: bytes) -> bytes:
    return bytes([len(data)]) + data


def _u32(number: int) -> bytes:
    return number.to_bytes(4, "little")
