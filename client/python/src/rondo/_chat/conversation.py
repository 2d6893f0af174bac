"""Turns of text in one session."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from rondo import Session, errors

# Enough of the prompt for the decoder to know whether the first token starts with a space.
_CONTEXT_TOKENS = 8
# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\n"), ord("\t")}, "\ufffd")
_CONTROLS[ord("\r")] = ""


@dataclass(frozen=True)
class Drawing:
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None


def decode(tokenizer: Tokenizer, context: Sequence[int], token_ids: Iterable[int]) -> Iterator[str]:
    """Yields text as soon as it is whole, since one character can span several tokens."""
    stream = DecodeStream(list(context), skip_special_tokens=True)
    held: list[int] = []
    for token_id in token_ids:
        held.append(token_id)
        if text := stream.step(tokenizer, token_id):
            held.clear()
            yield text
    yield tokenizer.decode(held)  # The text before a character that was cut short is not lost.


def take_turn(session: Session, tokenizer: Tokenizer, text: str, drawing: Drawing) -> bool:
    """Prints the continuation of the text. Returns false if a Ctrl-C cut the turn short."""
    # A later turn goes on with the same text, so it starts on a new line and has no first token.
    first = session.position == 0
    prompt = tokenizer.encode(
        text if first or not text else f"\n{text}", add_special_tokens=first
    ).ids
    with _interrupt_caught() as interrupted:
        try:
            generation = session.generate(
                prompt,
                **asdict(drawing),
                stop_token_ids=session.model.stop_token_ids,
                show_progress=True,
                should_stop=interrupted,
            )
        except errors.CancelledError:
            print(f"the prompt was stopped at position {session.position}", file=sys.stderr)
            return False
        with generation:
            for piece in decode(tokenizer, prompt[-_CONTEXT_TOKENS:], generation):
                print(
                    piece.translate(_CONTROLS) if sys.stdout.isatty() else piece, end="", flush=True
                )
        print(flush=True)
        return not interrupted()


@contextmanager
def _interrupt_caught() -> Iterator[Callable[[], bool]]:
    """A first Ctrl-C is only noted, so that what was printed is what the state holds."""
    caught = False

    def note(*_: object) -> None:
        nonlocal caught
        caught = True
        signal.signal(signal.SIGINT, previous)

    previous = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: caught
    finally:
        signal.signal(signal.SIGINT, previous)
