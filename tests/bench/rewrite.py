"""Times a published model as it rewrites a text of 1,000 tokens, with and without speculation.

A grammar holds the model to the edited text, because so small a model follows no instruction to
edit, and falls into loops even when it only has to copy. Prints tokens a second. Needs the Python
client with its `chat` extra.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import rondo
from rondo._server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {"plain": False, "speculation": True}
TOKENS = 1000
OPENING_TOKENS = 8  # The prompt starts the reply, or the model does not set out to copy.


def rewrite(
    client: rondo.Client, model: str, prompt: list[int], edited: str
) -> tuple[float, list[int]]:
    """Returns the tokens a second, and the reply."""
    grammar = rondo.Grammar(choice=[edited])
    reply = client.generate(prompt, model=model, temperature=0, grammar=grammar)
    start = time.perf_counter()  # The first token has arrived.
    ids = list(reply)
    return (len(ids) - 1) / (time.perf_counter() - start), ids


def compare(client: rondo.Client, tokenizer: Tokenizer, text: list[int]) -> None:
    opening, rest = text[:OPENING_TOKENS], text[OPENING_TOKENS:]
    prompt = [*text, *tokenizer.encode("\n\nThe same text again:\n\n").ids, *opening]
    edited, edits = re.subn(r"\bis\b", "was", tokenizer.decode(rest))
    (plain, expected), (quick, ids) = (rewrite(client, model, prompt, edited) for model in MODELS)
    if ids != expected or tokenizer.decode(ids) != edited:
        sys.exit("speculation changed the tokens, or the reply is not the edited text")
    print(f"plain\t{plain:.1f}\nspeculation\t{quick:.1f}\n# {len(ids)} tokens, {edits} edits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of 1,000 tokens or more")
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    arguments = parser.parse_args()

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    text = tokenizer.encode(arguments.text.read_text(encoding="utf-8")).ids[:TOKENS]
    models = [
        {"name": name, "language_model": {"checkpoint": folder, "speculation": speculation}}
        for name, speculation in MODELS.items()
    ]
    with tempfile.NamedTemporaryFile("w") as config:
        json.dump({"models": models}, config)
        config.flush()
        flags = [f"--config={config.name}", *arguments.flags]
        program = str(arguments.programs / "rondo-server")
        with serve(program, flags, is_quiet=True) as server, rondo.Client(server.address) as client:
            compare(client, tokenizer, text)


if __name__ == "__main__":
    main()
