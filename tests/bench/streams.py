"""Times many streams at once: natively, under a JSON schema, and through the gateway.

Prints rows of case, tokens a second, and the share of the native, unconstrained rate. The weights
are random, and so is the tokenizer. Needs the Python client with its `serve` extra, and the GPU to
itself. docs/gateway.md has the method.
"""

import argparse
import json
import random
import re
import selectors
import socket
import string
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
from random_model import read_shape, write_checkpoint
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from rondo._serve.listener import reserve, resolve
from rondo._server import serve
from rondo.v1 import rondo_pb2

PROMPT = "Describe some people."
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["author", "editor", "reader"]},
    "active": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
# With so many items, no reply ends before its `max_tokens`.
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON)},
    "minItems": 100,
}


def write_tokenizer(folder: Path) -> Tokenizer:
    """Words, and runs of punctuation. One token in about twenty can close a JSON string."""
    rng = random.Random(1)
    pieces = dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    size = read_shape(folder)["vocab_size"]
    while len(pieces) < size:
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8)))
        marks = "".join(rng.choices('",:{}[]\\.-01', k=rng.randint(1, 3)))
        kinds = ["Ġ" + word, word, word + '"', word + marks, marks]  # Ġ is a space.
        pieces[rng.choices(kinds, weights=[50, 38, 5, 2, 5])[0]] = None
    tokenizer = Tokenizer(BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return tokenizer


@contextmanager
def gateway(checkpoint: Path, server: str) -> Iterator[int]:
    """Yields its port."""
    launcher = [sys.executable, "-c", "from rondo._serve import main; main()"]
    command = [*launcher, str(checkpoint), "--port=0", f"--server={server}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        try:
            serving = re.search(r":(\d+)/v1", process.stdout.readline())
            yield int(serving[1]) if serving else sys.exit("the gateway did not start")
        finally:
            process.terminate()


class Streams:
    """Each method returns the seconds from its first request to the end of its last reply."""

    def __init__(self, count: int, tokenizer: Tokenizer, address: str, metrics: str) -> None:
        self.count = count
        self.tokenizer = tokenizer
        self.metrics = metrics
        self.channel = grpc.insecure_channel(
            address, [("SingleThreadedUnaryStream", 1), ("grpc.enable_http_proxy", 0)]
        )
        self.generate = self.channel.unary_stream("/rondo.v1.RondoService/Generate")

    def finished(self) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        scrape = direct.open(f"http://{self.metrics}/metrics").read().decode()
        counts = re.findall(r"^rondo_finished_generations_total\S* (\S+)", scrape, re.MULTILINE)
        return sum(map(float, counts))

    def native(self, tokens: int, schema: object = None) -> float:
        """Python could not keep up with every stream, so the server says when all have ended."""
        requests = [
            rondo_pb2.GenerateRequest(
                prompt=self.tokenizer.encode(PROMPT).ids,
                max_tokens=tokens,
                ignore_eos=True,
                sampling={"temperature": 1, "seed": seed},
                grammar={"json_schema": json.dumps(schema)} if schema else None,
            ).SerializeToString()
            for seed in range(self.count)
        ]
        goal, start = self.finished() + self.count, time.perf_counter()
        calls = list(map(self.generate, requests))
        last = list(calls.pop())
        while self.finished() < goal:
            if time.perf_counter() > start + 600:
                sys.exit("some streams failed or stalled")
        seconds = time.perf_counter() - start
        for messages in last, *calls[:: max(1, self.count // 8)]:
            responses = map(rondo_pb2.GenerateResponse.FromString, messages)
            ids = [id for response in responses for id in response.token_ids]
            if len(ids) != tokens or (schema and self.tokenizer.decode(ids)[0] != "["):
                sys.exit("a reply was cut short, or ignored its schema")
        return seconds

    def through_gateway(self, tokens: int, port: int) -> float:
        """Reads every byte of every stream as it comes, and parses them afterwards."""
        body = {"model": "m", "messages": [{"role": "user", "content": PROMPT}], "stream": True}
        usage = {"stream_options": {"include_usage": True}}
        head = "POST /v1/chat/completions HTTP/1.0\r\nContent-Type: application/json\r\n"
        replies = [bytearray() for _ in range(self.count)]
        with selectors.DefaultSelector() as selector, ExitStack() as stack:
            start = time.perf_counter()
            for seed, reply in enumerate(replies):
                drawing = {"max_tokens": tokens, "ignore_eos": True, "temperature": 1, "seed": seed}
                text = json.dumps(body | usage | drawing)
                stream = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
                stream.sendall(f"{head}Content-Length: {len(text)}\r\n\r\n{text}".encode())
                selector.register(stream, selectors.EVENT_READ, (stream, reply))
            while selector.get_map():
                for key, _ in selector.select():
                    stream, reply = key.data
                    if data := stream.recv(1 << 16):
                        reply += data
                    else:
                        selector.unregister(stream)
            seconds = time.perf_counter() - start
        for reply in replies:
            if not re.search(rb'"completion_tokens":%d\b' % tokens, reply):
                sys.exit(f"a reply through the gateway was cut short: {reply[-400:]!r}")
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("cases", nargs="+", choices=["schema", "gateway"])
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--runs", type=int, default=2, help="the best one counts")
    flags = parser.parse_args()

    def rate(measure: Callable[[int], float]) -> float:
        measure(min(flags.tokens, 32))  # Compiles the grammar, and captures the graphs.
        seconds = min(measure(flags.tokens) for _ in range(flags.runs))
        return float(flags.streams * flags.tokens / seconds)

    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        folder = Path(temporary)
        write_checkpoint(flags.programs, read_shape(flags.shape), folder)
        tokenizer = write_tokenizer(folder)
        metrics = str(stack.enter_context(reserve(resolve("127.0.0.1", 0))))
        arguments = [f"--checkpoint={folder}", "--name=m", f"--metrics-listen={metrics}"]
        program = str(flags.programs / "rondo-server")
        server = serve(program, [*arguments, f"--device={flags.device}"], is_quiet=False)
        address = stack.enter_context(server).address
        streams = Streams(flags.streams, tokenizer, address, metrics)
        rates = {"native": rate(streams.native)}
        if "schema" in flags.cases:
            rates["schema"] = rate(lambda tokens: streams.native(tokens, SCHEMA))
        if "gateway" in flags.cases:
            port = stack.enter_context(gateway(folder, address))
            rates["gateway"] = rate(lambda tokens: streams.through_gateway(tokens, port))

    print("case\ttokens/s\tshare")
    for case, value in rates.items():
        name = f"{flags.shape.name} {case} {flags.streams}x{flags.tokens}"
        print(f"{name}\t{value:.0f}\t{value / rates['native']:.3f}")


if __name__ == "__main__":
    main()
