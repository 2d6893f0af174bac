"""Times a published model as it repeats a text of 1,000 tokens, with and without speculation.

Prints tokens a second. Needs the Python client with its `chat` extra.
"""

import argparse
import difflib
import json
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import rondo
from rondo._server import serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 1000


def rewrite(
    client: rondo.Client, model: str, prompt: list[int], banned: int
) -> tuple[float, list[int]]:
    reply = client.generate(
        prompt,
        model=model,
        max_tokens=TOKENS,
        temperature=0,
        ignore_eos=True,
        logit_bias={banned: -100},
    )
    start = time.perf_counter()  # The first token has arrived.
    ids = list(reply)
    return (len(ids) - 1) / (time.perf_counter() - start), ids


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a file of 1,000 tokens or more")
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument("flags", nargs="*", help="for the server, after --")
    arguments = parser.parse_args()

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    text = tokenizer.encode(arguments.text.read_text(encoding="utf-8")).ids[:TOKENS]
    prompt = [*text, *tokenizer.encode("\n\nThe same text again:\n\n").ids, *text[:8]]
    # So small a model follows no instruction to edit. Denied a common word, it has to.
    [banned] = tokenizer.encode(" is").ids

    models = [
        {
            "name": name,
            "language_model": {"checkpoint": folder, "speculation": name == "speculation"},
        }
        for name in ("plain", "speculation")
    ]
    with tempfile.NamedTemporaryFile("w") as config:
        json.dump({"models": models}, config)
        config.flush()
        flags = [f"--config={config.name}", *arguments.flags]
        program = str(arguments.programs / "rondo-server")
        with serve(program, flags, is_quiet=True) as server, rondo.Client(server.address) as client:
            plain, expected = rewrite(client, "plain", prompt, banned)
            quick, ids = rewrite(client, "speculation", prompt, banned)
    if ids != expected:
        sys.exit("speculation changed the tokens")
    likeness = difflib.SequenceMatcher(a=text, b=ids, autojunk=False).ratio()
    print(f"plain\t{plain:.1f}\nspeculation\t{quick:.1f}\n# likeness to the text: {likeness:.2f}")


if __name__ == "__main__":
    main()
