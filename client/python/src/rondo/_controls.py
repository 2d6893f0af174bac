"""What steers a generation, and how it is put on the wire."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, NamedTuple, TypedDict, get_origin, get_type_hints

from rondo._info import ModelInfo
from rondo._tokens import TokenIds, check_token_ids
from rondo.errors import BadRequestError, TooLargeError
from rondo.v1 import rondo_pb2 as pb

_MAX_TOP_TOKENS = 20


@dataclass(frozen=True, kw_only=True)
class Grammar:
    """Text that a generation must produce. Set exactly one field, and `after` if need be."""

    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    """Must match the whole text."""
    ebnf: str | None = None
    """In xgrammar's EBNF, starting at the rule `root`."""
    structural_tag: Mapping[str, Any] | str | None = None
    """One of xgrammar's: free text with constrained parts, such as tool calls."""
    json_object: bool = False
    choice: Sequence[str] | None = None
    after: str = ""
    """The grammar starts only after this text, such as "</think>"."""


class _Range(NamedTuple):
    least: float
    greatest: float
    in_words: str


class Controls(TypedDict, total=False):
    """The keywords of `generate`. None is the same as leaving one out.

    The first seven default to `model.default_sampling`, unless `temperature` is 0.
    """

    temperature: Annotated[float | None, _Range(0, 3.4e38, "finite and not negative")]
    """0 takes the likeliest token."""
    min_p: Annotated[float | None, _Range(0, 1, "from 0 to 1")]
    """Keeps the tokens that are at least this many times as likely as the likeliest."""
    top_k: Annotated[int | None, _Range(0, 2**32 - 1, "a count of tokens")]
    """Then this many of the likeliest. 0 keeps all."""
    top_p: Annotated[float | None, _Range(math.ulp(0), 1, "above 0 and at most 1")]
    """Then the fewest that hold this share of the probability."""
    presence_penalty: Annotated[float | None, _Range(-2, 2, "from -2 to 2")]
    """Taken from the logit of each token sampled so far."""
    frequency_penalty: Annotated[float | None, _Range(-2, 2, "from -2 to 2")]
    """Likewise, for each time that it was sampled."""
    repetition_penalty: Annotated[float | None, _Range(0.01, 100, "from 0.01 to 100")]
    """Above 1, discourages the prompt's tokens and those sampled so far."""
    seed: Annotated[int | None, _Range(0, 2**64 - 1, "from 0 to 2**64 - 1")]
    """The same state, settings and seed sample the same tokens. By default it is random."""
    logit_bias: Mapping[int, float] | None
    """Added to the logits of these token ids. From -100 to 100."""
    stop_token_ids: TokenIds | None
    """Any of these is the last token, as is any of `model.stop_token_ids`."""
    ignore_eos: bool | None
    """Samples past `model.stop_token_ids`, the checkpoint's ends of a text."""
    stop: str | Sequence[str] | None
    """The token that completes one of these strings is the last."""
    min_tokens: int | None
    """No stop token or string ends it sooner."""
    grammar: Grammar | None
    top_tokens: int | None
    """Reports this many of the likeliest tokens beside each one sampled. At most 20."""


# The options of `Controls` that have a range are the fields of `pb.Sampling`.
_SAMPLING: dict[str, _Range] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Controls, include_extras=True).items()
    if get_origin(hint) is Annotated
}


def request_of(model: ModelInfo, max_tokens: int, controls: Controls) -> pb.GenerateRequest:
    """Checks what it can, since the server sees these only with a long prompt's last message."""
    if unknown := controls.keys() - Controls.__optional_keys__:
        raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
    given: dict[str, Any] = {name: value for name, value in controls.items() if value is not None}
    stop_token_ids = check_token_ids(model, given.get("stop_token_ids", ())).tolist()
    max_tokens = _count_of("max_tokens", max_tokens, 1, model.max_generate_tokens)

    sampling = {name: given[name] for name in _SAMPLING if name in given}
    for name, value in sampling.items():
        least, greatest, in_words = _SAMPLING[name]
        if not least <= value <= greatest:
            raise BadRequestError(f"{name} must be {in_words}, and is {value}")

    logit_bias = given.get("logit_bias", {})
    biased_ids = check_token_ids(model, list(logit_bias)).tolist()
    return pb.GenerateRequest(
        model=model.name,
        max_tokens=max_tokens,
        sampling=pb.Sampling(use_model_defaults=True, **sampling),
        stop_token_ids=stop_token_ids,
        ignore_eos=bool(given.get("ignore_eos")),
        stop_strings=_strings_of(given.get("stop", ())),
        min_tokens=_count_of("min_tokens", given.get("min_tokens", 0), 0, max_tokens),
        logit_bias=dict(zip(biased_ids, map(float, logit_bias.values()), strict=True)),
        grammar=_grammar_of(given["grammar"]) if "grammar" in given else None,
        top_tokens=top_tokens_of("top_tokens", given.get("top_tokens", 0)),
    )


def _count_of(name: str, value: int, least: int, greatest: int) -> int:
    if not least <= value <= greatest:
        raise (BadRequestError if value < least else TooLargeError)(
            f"{name} is {value}, not from {least} to {greatest}"
        )
    return operator.index(value)


def top_tokens_of(name: str, value: int) -> int:
    return _count_of(name, value, 0, _MAX_TOP_TOKENS)


def needs_whole_prompt(model: ModelInfo, request: pb.GenerateRequest) -> bool:
    """Whether a long prompt must go in one message, with its generation.

    The repetition penalty covers only the request's own prompt. The other three are judged by the
    server, whose refusal must not leave part of the prompt in the session.
    """
    sampling = request.sampling
    if sampling.HasField("repetition_penalty"):
        penalty = sampling.repetition_penalty
    elif sampling.HasField("temperature") and sampling.temperature == 0:
        penalty = 1
    else:
        penalty = model.default_sampling.get("repetition_penalty", 1)
    return bool(
        penalty != 1 or request.stop_strings or request.logit_bias or request.HasField("grammar")
    )


def _strings_of(strings: str | Sequence[str]) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)


def _grammar_of(grammar: Grammar) -> pb.Grammar:
    if not isinstance(grammar, Grammar):
        raise TypeError(f"grammar must be a rondo.Grammar, not a {type(grammar).__name__}")
    values = {f.name: getattr(grammar, f.name) for f in fields(grammar) if f.name != "after"}
    kinds = {name: value for name, value in values.items() if value not in (None, False)}
    if len(kinds) != 1:
        raise BadRequestError(f"a grammar has one of {', '.join(values)}; got {list(kinds)}")
    [(name, value)] = kinds.items()
    if name == "choice":
        value = pb.Grammar.Choice(options=_strings_of(value))
    elif isinstance(value, Mapping):
        value = json.dumps(dict(value), ensure_ascii=False)
    return pb.Grammar(after=grammar.after, **{name: value})
