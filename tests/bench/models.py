"""Times whole language models with random weights, through gRPC, and prints rows of case, peer, ms.

Each shape gets a server of its own for each peer. Figures that are not times are printed
as comments. Needs the Python client, and the GPU to itself. docs/speed.md has the method.
"""

import argparse
import itertools
import json
import random
import re
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TypeVar

import grpc
from random_model import flatten_logits, read_shape, write_checkpoint

import rondo
from rondo._serve.listener import reserve, resolve
from rondo._server import serve
from rondo.v1 import rondo_pb2

SHAPES = Path(__file__).parent / "shapes"
USUAL_SHAPES = [
    "qwen3.5-0.8b",
    "qwen3.5-9b",
    "granite-4.0-h-micro",
    "mamba2-2.7b",
    "qwen3.5-35b-a3b-fp8",
]
STEPS = 128  # That are timed in a decode.
ROUND = 4  # The tokens of a step that accepts all of an MTP head's guesses.
LONG = 65_536
LONGEST = 262_144
MIB = 1 << 20

# What each peer changes in the model's config and in the limits. Greedy draws from random weights
# fall into loops, which speculation would guess, so only one peer has it.
SMALL_POOL = {"state_pool_bytes": 8 << 30}
PEERS: dict[str, tuple[dict[str, bool], dict[str, int]]] = {
    "rondo": ({}, {}),
    "rondo, speculation": ({"speculation": True}, {}),
    "rondo, no same_bits": ({"same_bits": False}, {}),
    "rondo, small pool": ({}, SMALL_POOL),
    "rondo, small pool, no prefix cache": ({"prefix_cache": False}, SMALL_POOL),
}

T = TypeVar("T")

threads = ThreadPoolExecutor(160)


def prompt(tokens: int) -> list[int]:
    return random.choices(range(100, 50_000), k=tokens)


def timed(call: Callable[[], T]) -> tuple[float, T]:
    """Milliseconds, and the result."""
    start = time.perf_counter()
    result = call()
    return 1e3 * (time.perf_counter() - start), result


def median(measure: Callable[[], float], runs: int) -> float:
    measure()
    return statistics.median(measure() for _ in range(runs))


def step_ms(generation: rondo.Generation, tokens_per_step: int = 1) -> float:
    """The time between a generation's steps, after the first few."""
    marks: list[tuple[float, float, float]] = []
    for level in (8, 8 + STEPS):
        while len(generation.token_ids) < level * tokens_per_step:
            next(generation)
        marks.append((time.perf_counter(), time.thread_time(), len(generation.token_ids)))
    seconds, busy, tokens = (after - before for before, after in zip(*marks, strict=True))
    if busy > 0.7 * seconds:
        sys.exit("the client hardly waited for the server, so the time would be its own")
    return float(1e3 * seconds / tokens * tokens_per_step)


class Bench:
    """The cases, on one server."""

    def __init__(self, shape: str, peer: str, address: str, metrics: str, pid: int) -> None:
        self.shape = shape
        self.peer = peer
        self.client = rondo.Client(address)
        self.channel = grpc.insecure_channel(
            address, [("SingleThreadedUnaryStream", 1), ("grpc.enable_http_proxy", 0)]
        )
        self.metrics = metrics
        self.pid = pid

    def row(self, case: str, ms: float) -> None:
        print(f"{self.shape} {case}\t{self.peer}\t{ms:.3f}", flush=True)

    def note(self, what: str, size: float) -> None:
        print(f"# {self.shape} {what}: {size / MIB:.1f} MiB", flush=True)

    def metric(self, name: str) -> float:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        scrape = direct.open(f"http://{self.metrics}/metrics").read().decode()
        [value] = re.findall(rf"^{re.escape(name)} (\S+)", scrape, re.MULTILINE)
        return float(value)

    def host_bytes(self) -> int:
        """Of the server's own memory, which leaves out the files that it maps."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))

    @contextmanager
    def sessions(self, count: int, context: int = 0) -> Iterator[list[rondo.Session]]:
        with ExitStack() as stack:
            sessions = [stack.enter_context(self.client.open()) for _ in range(count)]
            if context > 0:
                prompts = [prompt(context) for _ in sessions]
                list(threads.map(rondo.Session.append_tokens, sessions, prompts))
            yield sessions

    @contextmanager
    def decoding(
        self, count: int, context: int, tokens: int, temperature: float = 0
    ) -> Iterator[list[rondo.Generation]]:
        """Sessions that all decode, from the start of the last until the block ends."""
        with self.sessions(count, context) as sessions, ExitStack() as stack:

            def start(session: rondo.Session) -> rondo.Generation:
                return session.generate(max_tokens=tokens, temperature=temperature, ignore_eos=True)

            generations = [*threads.map(start, sessions[:-1]), start(sessions[-1])]
            stack.callback(lambda: list(threads.map(rondo.Generation.close, generations)))
            yield generations
            if sum(info.generating for info in self.client.sessions()) != count:
                sys.exit("some sessions stopped decoding too soon")

    def decode_ms(self, count: int, context: int) -> float:
        """Only the last session's stream is read, to spare the client. All are sent."""
        with self.decoding(count, context, 2 * STEPS) as generations:
            return step_ms(generations[-1])

    def round_ms(self, count: int) -> float:
        """A step that guesses with the MTP head, and accepts every guess: see `flatten_logits`."""
        self.generate([prompt(8)], ROUND * STEPS)  # So that the server comes to trust the head.
        accepted = 'rondo_speculative_accepted_tokens_total{model="m"}'
        before = self.metric(accepted)
        with self.decoding(count, 1024, 2 * ROUND * STEPS) as generations:
            ms = step_ms(generations[-1], ROUND)
            # The sessions go on decoding, so the count at the listing lies between these two.
            least = self.metric(accepted) - before
            tokens = sum(info.position - 1024 for info in self.client.sessions())
            most = self.metric(accepted) - before
        if not least / tokens - 0.02 < (ROUND - 1) / ROUND < most / tokens + 0.02:
            sys.exit(f"{most / tokens:.0%} of tokens were guessed, so not every step gave {ROUND}")
        return ms

    def generate(
        self, prompts: list[list[int]], tokens: int, temperature: float = 0
    ) -> tuple[float, list[list[int]]]:
        """Calls without a session: the time until each has its first token, and the replies.

        The requests are serialised beforehand, and sent without the client's checks.
        """
        method = self.channel.unary_stream("/rondo.v1.RondoService/Generate")
        sampling = rondo_pb2.Sampling(temperature=temperature)
        requests = [
            rondo_pb2.GenerateRequest(
                prompt=ids, max_tokens=tokens, sampling=sampling, ignore_eos=True
            ).SerializeToString()
            for ids in prompts
        ]
        start = time.perf_counter()
        calls = [method(request) for request in requests]
        firsts = [next(call) for call in calls]
        ms = 1e3 * (time.perf_counter() - start)
        parse = rondo_pb2.GenerateResponse.FromString
        if not all(parse(first).token_ids for first in firsts):
            sys.exit("a first response had no token")
        return ms, [
            [token for response in (first, *call) for token in parse(response).token_ids]
            for first, call in zip(firsts, calls, strict=True)
        ]

    def first_token_ms(self, count: int, tokens: int) -> float:
        return self.generate([prompt(tokens) for _ in range(count)], 1)[0]

    def next_turn_ms(self) -> float:
        history = prompt(15_500 + random.randrange(600))
        [reply] = self.generate([history], 200)[1]
        return self.generate([[*history, *reply, *prompt(100)]], 1)[0]

    def misses_ms(self) -> float:
        """Of each prompt, when 32 at a time share nothing and the cache is always evicting."""
        prompts = [prompt(1024) for _ in range(128)]
        with ThreadPoolExecutor(32) as clients:
            ms, _ = timed(lambda: list(clients.map(lambda ids: self.generate([ids], 4), prompts)))
        return ms / len(prompts)

    def sampled_ms(self, count: int) -> float:
        """Random weights draw tokens that nothing can guess."""
        with self.decoding(count, 1024, 2 * STEPS, temperature=1) as generations:
            return step_ms(generations[-1])

    def gaps_beside(
        self, work: Callable[[], object], readers: int = 32
    ) -> tuple[list[float], float]:
        """The gaps between the tokens of 32 sessions while `work` runs, and its own time. A small
        model outruns a client that reads all 32."""

        def gaps_of(generation: rondo.Generation) -> list[float]:
            arrivals = []
            for _ in generation:
                if working.done():
                    break
                arrivals.append(time.perf_counter())
            return [1e3 * (b - a) for a, b in itertools.pairwise(arrivals) if b > start]

        def work_later() -> float:
            time.sleep(max(start - time.perf_counter(), 0))
            return timed(work)[0]

        with self.decoding(32, 1024, 4096) as generations:
            start = time.perf_counter() + 0.3  # By then the readers have caught up.
            working = threads.submit(work_later)
            gaps = [gap for gaps in threads.map(gaps_of, generations[-readers:]) for gap in gaps]
        return gaps, working.result()

    def report_gaps(self, case: str, gaps: list[float]) -> None:
        self.row(f"median-between-tokens {case}", statistics.median(gaps))
        self.row(f"p99-between-tokens {case}", statistics.quantiles(gaps, n=100)[-1])

    def stall(self) -> None:
        """Decodes beside a long prompt."""
        case = f"32x1024 beside 1x{LONG}"
        with self.sessions(1) as [late]:
            ids = prompt(LONG)
            gaps, ms = self.gaps_beside(lambda: late.append_tokens(ids))
        self.report_gaps(case, gaps)
        self.row(f"prompt {case}", ms)

    def saving(self) -> None:
        """Decodes alone, beside saves that keep the disk's four lanes busy, and beside only the
        appends that give those saves something to write."""
        self.report_gaps("32x1024", self.gaps_beside(lambda: time.sleep(3), readers=1)[0])

        def beside(name: str, after_append: Callable[[rondo.Session], object]) -> float:
            """Returns the seconds that `after_append` took, on average."""
            times: list[float] = []

            def change(session: rondo.Session) -> None:
                end = time.perf_counter() + 3
                while time.perf_counter() < end:
                    session.append_tokens([1])
                    times.append(timed(lambda: after_append(session))[0])

            with self.sessions(4, 1024) as sessions:
                gaps, _ = self.gaps_beside(lambda: list(threads.map(change, sessions)), readers=1)
            self.report_gaps(f"32x1024 beside {name}", gaps)
            return statistics.mean(times) / 1e3

        pause = beside("saves", rondo.Session.save)
        beside("appends", lambda _: time.sleep(pause))

    def fork(self) -> None:
        """One token short of a whole page, so that the most is copied."""
        used = 'rondo_tier_used_bytes{tier="device"}'
        with self.sessions(1, LONG - 1) as [parent], ExitStack() as stack:
            before = self.metric(used)
            times = [timed(lambda: stack.enter_context(parent.fork()))[0] for _ in range(9)]
            self.row(f"fork 1x{LONG}", statistics.median(times))
            self.note(f"fork 1x{LONG}, new memory", (self.metric(used) - before) / len(times))

    def longest(self) -> None:
        """A session that ends at the model's limit, and its twin from a snapshot."""
        device = "rondo_device_memory_used_bytes"
        device_before, host_before = self.metric(device), self.host_bytes()
        host_sizes = []

        def watch(case: str, call: Callable[[], T]) -> T:
            running = threads.submit(timed, call)
            while not running.done():
                host_sizes.append(self.host_bytes())
                time.sleep(0.02)
            ms, result = running.result()
            self.row(f"{case} 1x{LONGEST}", ms)
            return result

        ids = prompt(LONGEST - 2 * STEPS)
        with self.sessions(1) as [session], tempfile.TemporaryDirectory() as folder:
            file = Path(folder) / "snapshot.safetensors"
            watch("prefill", lambda: session.append_tokens(ids))
            watch("export", lambda: session.export_to(file))
            with watch("import", lambda: self.client.import_snapshot(session.model, file)) as twin:
                original = session.generate(max_tokens=2 * STEPS, ignore_eos=True)
                self.row(f"decode 1x{LONGEST}", step_ms(original))
                list(original)
                if list(twin.generate(max_tokens=2 * STEPS, ignore_eos=True)) != original.token_ids:
                    sys.exit("the imported session drew other tokens")
            self.note(f"1x{LONGEST}, snapshot", file.stat().st_size)
        self.note(f"1x{LONGEST}, growth of GPU memory", self.metric(device) - device_before)
        self.note(f"1x{LONGEST}, peak growth of host memory", max(host_sizes) - host_before)

    def run(self, wanted: str, weight_bytes: int) -> None:
        def decode(count: int, context: int, runs: int) -> Callable[[], float]:
            return lambda: min(self.decode_ms(count, context) for _ in range(runs))

        cases: dict[str, Callable[[], float | None]] = {
            "decode 1x1024": decode(1, 1024, 3),
            "decode 32x1024": decode(32, 1024, 2),
            "prefill 4x2048": lambda: median(lambda: self.first_token_ms(4, 2048), 5),
            "prefill 1x128": lambda: median(lambda: self.first_token_ms(1, 128), 31),
            f"decode 1x{LONG}": decode(1, LONG, 1),
            f"prefill 1x{LONG}": lambda: min(self.first_token_ms(1, LONG) for _ in range(2)),
            "next-turn 16000+100": lambda: median(self.next_turn_ms, 3),
            "decode 128x1024": decode(128, 1024, 2),
            "sampled 1x1024": lambda: min(self.sampled_ms(1) for _ in range(2)),
            "sampled 32x1024": lambda: self.sampled_ms(32),
            "sampled 128x1024": lambda: self.sampled_ms(128),
            "misses 32x1024": lambda: median(self.misses_ms, 2),
        }
        if self.shape == "qwen3.5-9b":
            cases |= {"stall": self.stall, "saving": self.saving, "fork": self.fork}
        if self.shape == "qwen3.5-0.8b":
            cases |= {"saving": self.saving, "longest": self.longest}
        if self.shape.endswith("-mtp") and PEERS[self.peer][0].get("speculation"):
            cases |= {f"round {n}x1024": partial(self.round_ms, n) for n in (1, 32)}
        for case, measure in cases.items():
            if re.search(wanted, case) and (ms := measure()) is not None:
                self.row(case, ms)
        pool = self.metric('rondo_tier_bytes{tier="device"}')
        beyond = self.metric("rondo_device_memory_used_bytes") - pool - weight_bytes
        self.note("GPU memory beyond the weights and the pool", beyond)


@contextmanager
def serve_as(
    programs: Path, device: str, checkpoint: Path, peer: str
) -> Iterator[tuple[str, str, int]]:
    """Yields the addresses of gRPC and of the metrics, and the server's process id."""
    changes, limits = PEERS[peer]
    model = {"name": "m", "language_model": {"checkpoint": ".", "speculation": False, **changes}}
    config = checkpoint / "rondo.json"
    config.write_text(json.dumps({"models": [model], "limits": limits}))
    with reserve(resolve("127.0.0.1", 0)) as metrics:
        flags = [f"--config={config}", f"--device={device}", f"--metrics-listen={metrics}"]
        flags += [f"--state-dir={checkpoint / 'sessions'}"]  # Port 0 has none by default.
        with serve(str(programs / "rondo-server"), flags, is_quiet=False) as server:
            yield server.address, str(metrics), server.process.pid


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=Path, help="folders with a config.json")
    parser.add_argument("--programs", type=Path, default=Path("build/bin"))
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--quantize", choices=["fp8", "int4"], help="all but the head")
    parser.add_argument("--mtp", action="store_true", help="add an MTP head to a dense Qwen3.5")
    parser.add_argument(
        "--run",
        nargs=2,
        action="append",
        metavar=("PEER", "CASES"),
        help=f"one of {list(PEERS)}, and a regular expression that picks cases; may be repeated",
    )
    arguments = parser.parse_args()

    print("case\tpeer\tms", flush=True)
    for shape in arguments.shapes or [SHAPES / name for name in USUAL_SHAPES]:
        name = "-".join(filter(None, [shape.name, arguments.quantize, arguments.mtp and "mtp"]))
        config = read_shape(shape) | ({"mtp_num_hidden_layers": 1} if arguments.mtp else {})
        if arguments.mtp and "num_experts" in config:
            parser.error(
                "with --mtp all sessions draw one token, and would choose the same experts"
            )
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_checkpoint(arguments.programs, config, folder, arguments.quantize)
            if arguments.mtp:
                flatten_logits(folder)
            weight_bytes = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            for peer, cases in arguments.run or [("rondo", "")]:
                start = time.perf_counter()
                with serve_as(arguments.programs, arguments.device, folder, peer) as server:
                    ready_ms = 1e3 * (time.perf_counter() - start)
                    bench = Bench(name, peer, *server)
                    bench.row("start-up", ready_ms)
                    bench.run(cases, weight_bytes)


if __name__ == "__main__":
    main()
