"""The peers' side of each benchmark case: flash-linear-attention (FLA) and mamba_ssm.

Like Rondo, a peer starts from raw bf16 inputs, does its own gates and norms, and reads and writes
fp32 state. cases.cc has the same groups, under the same names.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

import authors
import torch

Call = Callable[[], object]
Arguments = dict[str, object]

KEY_DIM = 128
SESSIONS = (1, 4, 8, 16, 32, 64, 128, 256)
PREFILL_LENGTHS = {
    "1x8192": [8192],
    "8x1024": [1024] * 8,
    "ragged": [1300, 547, 2048, 963, 271, 3063],
    "4x8192": [8192] * 4,
}
FUSED_DELTA_RULE: Arguments = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
}


@dataclass(frozen=True)
class Case:
    name: str
    peer: str
    least_bytes: int  # Every input read and every output written once, state included.
    kernel: Callable[..., object]
    arguments: Callable[[], Arguments]

    def make(self) -> Call:
        """A call with inputs of its own."""
        return partial(self.kernel, **self.arguments())


def bf16(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def fp32(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.float32)


@dataclass(frozen=True)
class Layer:
    """One of the families that FLA implements."""

    family: str
    key_heads: int
    value_heads: int

    @property
    def value_dim(self) -> int:
        return 256 if self.family == "gla" else 128

    @property
    def delta_rule(self) -> bool:
        return self.family in ("kda", "gdn")

    @property
    def gate_shape(self) -> tuple[int, ...]:
        return (self.value_heads, KEY_DIM) if self.family in ("kda", "gla") else (self.value_heads,)

    def name(self, phase: str, size: str) -> str:
        return f"{self.family} {phase} H={self.key_heads} HV={self.value_heads} {size}"

    def least_bytes(self, sessions: int, tokens: int) -> int:
        values = self.value_heads * self.value_dim
        gates = torch.Size(self.gate_shape).numel() + self.value_heads * self.delta_rule
        token = 2 * self.key_heads * KEY_DIM + 2 * values + gates
        return int(2 * tokens * token + 8 * sessions * values * KEY_DIM)

    def arguments(self, tokens: tuple[int, int], sessions: int, k_last: bool) -> Arguments:
        state = (self.value_dim, KEY_DIM) if k_last else (KEY_DIM, self.value_dim)
        gate = bf16(*tokens, *self.gate_shape)
        arguments: Arguments = {
            "q": bf16(*tokens, self.key_heads, KEY_DIM),
            "k": bf16(*tokens, self.key_heads, KEY_DIM),
            "v": bf16(*tokens, self.value_heads, self.value_dim),
            "g": gate if self.delta_rule else -gate.abs() / 16,
            "initial_state": fp32(sessions, self.value_heads, *state),
            "output_final_state": True,
            "state_v_first": k_last,
        }
        if self.delta_rule:
            arguments |= FUSED_DELTA_RULE
            arguments["beta"] = bf16(*tokens, self.value_heads)
            arguments["A_log"] = -fp32(self.value_heads).abs()
            arguments["dt_bias"] = fp32(*self.gate_shape).flatten()
        return arguments

    def ragged_arguments(self, lengths: list[int]) -> Arguments:
        offsets = ragged_offsets(tuple(lengths))
        return self.arguments((1, sum(lengths)), len(lengths), True) | {"cu_seqlens": offsets}


@cache
def ragged_offsets(lengths: tuple[int, ...]) -> torch.Tensor:
    """Shared by a case's calls: FLA plans for each new tensor on the host, and a graph cannot."""
    return torch.tensor([0, *itertools.accumulate(lengths)], device="cuda")


def fla_decode(kernel: Callable[..., object], layers: list[Layer]) -> Iterator[Case]:
    for layer, n, k_last in itertools.product(layers, SESSIONS, (False, True)):
        yield Case(
            layer.name("decode", f"N={n}"),
            "fla k-last" if k_last else "fla v-last",
            layer.least_bytes(n, n),
            kernel,
            partial(layer.arguments, (n, 1), n, k_last),
        )


def fla_prefill(
    peer: str, kernel: Callable[..., object], layer: Layer, sizes: dict[str, list[int]]
) -> Iterator[Case]:
    for size, lengths in sizes.items():
        least_bytes = layer.least_bytes(len(lengths), sum(lengths))
        arguments = partial(layer.ragged_arguments, lengths)
        yield Case(layer.name("prefill", size), peer, least_bytes, kernel, arguments)


def kda_decode() -> Iterator[Case]:
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    heads = ((8, 128), (32, 128), (64, 128), (32, 32))
    return fla_decode(fused_recurrent_kda_fwd, [Layer("kda", *pair) for pair in heads])


def gdn_decode() -> Iterator[Case]:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    return fla_decode(fused_recurrent_gated_delta_rule, [Layer("gdn", 16, 32)])


def gla_decode() -> Iterator[Case]:
    from fla.ops.gla import fused_recurrent_gla

    def kernel(g: torch.Tensor, **arguments: object) -> object:
        return fused_recurrent_gla(gk=g, **arguments)

    return fla_decode(kernel, [Layer("gla", 4, 4)])


def kda_prefill(gate: str, **options: object) -> Iterator[Case]:
    from fla.ops.kda import chunk_kda

    cases = partial(fla_prefill, f"fla {gate} gate", partial(chunk_kda, **options))
    for heads in (32, 64):
        yield from cases(Layer("kda", heads, heads), PREFILL_LENGTHS)
    yield from cases(Layer("kda", 8, 8), {"1x65536": [65536]})


def gdn_prefill() -> Iterator[Case]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    cases = partial(fla_prefill, "fla", chunk_gated_delta_rule)
    for heads in (32, 64):
        yield from cases(Layer("gdn", 16, heads), PREFILL_LENGTHS)
    yield from cases(Layer("gdn", 4, 8), {"1x65536": [65536]})


def gla_prefill() -> Iterator[Case]:
    from fla.ops.gla import chunk_gla

    return fla_prefill("fla", chunk_gla, Layer("gla", 32, 32), {"8x1024": [1024] * 8})


def simple_gla_prefill() -> Iterator[Case]:
    from fla.ops.simple_gla import chunk_simple_gla

    layer = Layer("simple_gla", 32, 32)
    return fla_prefill("fla", chunk_simple_gla, layer, {"8x1024": [1024] * 8})


def diagonal_prefill() -> Iterator[Case]:
    from fla.ops.hgrn import chunk_hgrn, fused_recurrent_hgrn

    sessions, width = 4, 2048

    def arguments(tokens: int) -> Arguments:
        return {
            "x": fp32(sessions, tokens, width),
            "g": -fp32(sessions, tokens, width).abs(),
            "initial_state": fp32(sessions, width),
            "output_final_state": True,
        }

    for tokens in (128, 512, 1024, 2048, 4096, 8192):
        for kernel in (fused_recurrent_hgrn, chunk_hgrn):
            yield Case(
                f"diagonal prefill fp32 D={width} {sessions}x{tokens}",
                f"fla {kernel.__name__}",
                (12 * tokens + 8) * sessions * width,
                kernel,
                partial(arguments, tokens),
            )


SSD_HEADS, SSD_VALUE_DIM, SSD_CHUNK = 80, 64, 256


def ssd_least_bytes(sessions: int, tokens: int) -> int:
    values = SSD_HEADS * SSD_VALUE_DIM
    return sessions * (2 * tokens * (2 * values + 2 * KEY_DIM + SSD_HEADS) + 8 * values * KEY_DIM)


def ssd_decode() -> Iterator[Case]:
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    heads, rows = SSD_HEADS, SSD_VALUE_DIM

    def arguments(n: int) -> Arguments:
        return {
            "state": fp32(n, heads, rows, KEY_DIM),
            "x": bf16(n, heads, rows),
            "dt": bf16(n, heads, 1).expand(n, heads, rows),
            "A": (-fp32(heads, 1, 1).abs()).expand(heads, rows, KEY_DIM),
            "B": bf16(n, 1, KEY_DIM),
            "C": bf16(n, 1, KEY_DIM),
            "D": fp32(heads, 1).expand(heads, rows),
            "dt_bias": fp32(heads, 1).expand(heads, rows),
            "dt_softplus": True,
        }

    for n in SESSIONS:
        name = f"ssd decode H={heads} N={n}"
        least_bytes = ssd_least_bytes(n, 1)
        yield Case(name, "mamba_ssm", least_bytes, selective_state_update, partial(arguments, n))


def ssd_prefill() -> Iterator[Case]:
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    heads, rows = SSD_HEADS, SSD_VALUE_DIM

    def arguments(n: int, tokens: int) -> Arguments:
        return {
            "x": bf16(n, tokens, heads, rows),
            "dt": bf16(n, tokens, heads),
            "A": -fp32(heads).abs(),
            "B": bf16(n, tokens, 1, KEY_DIM),
            "C": bf16(n, tokens, 1, KEY_DIM),
            "chunk_size": SSD_CHUNK,
            "D": fp32(heads),
            "dt_bias": fp32(heads),
            "dt_softplus": True,
            "initial_states": fp32(n, heads, rows, KEY_DIM),
            "return_final_states": True,
        }

    # 64 x 8192 is left out: mamba_ssm's offsets overflow there.
    for n, tokens in ((1, 8192), (8, 1024), (8, 4096), (1, 65536), (32, 8192)):
        yield Case(
            f"ssd prefill H={heads} {n}x{tokens}",
            "mamba_ssm",
            ssd_least_bytes(n, tokens),
            mamba_chunk_scan_combined,
            partial(arguments, n, tokens),
        )


def mamba1_decode() -> Iterator[Case]:
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    channels, size = 5120, 16

    def arguments(n: int) -> Arguments:
        return {
            "state": fp32(n, channels, size),
            "x": bf16(n, channels),
            "dt": bf16(n, channels),
            "A": -fp32(channels, size).abs(),
            "B": bf16(n, size),
            "C": bf16(n, size),
            "D": fp32(channels),
            "dt_bias": fp32(channels),
            "dt_softplus": True,
        }

    for n in SESSIONS:
        name = f"mamba1 decode D={channels} N={n}"
        least_bytes = n * (2 * (3 * channels + 2 * size) + 2 * 4 * channels * size)
        yield Case(name, "mamba_ssm", least_bytes, selective_state_update, partial(arguments, n))


LOW_RANK_VALUE_DIM = 64
Sizes = dict[str, tuple[int, int]]  # Sessions and tokens, by the end of a case's name.
DECODE_SIZES = {f"N={n}": (n, 1) for n in SESSIONS}
PREFILL_SIZES = {"1x8192": (1, 8192), "8x1024": (8, 1024)}


@dataclass(frozen=True)
class LowRankLayer:
    """An operator of authors.py, by the shapes of one token's inputs and of one session's state."""

    prepare: Callable[..., Call]
    family: str
    shape: str  # As a case's name has it.
    peer: str
    outputs: int  # Of one token.
    inputs: dict[str, tuple[int, ...]]
    parameters: dict[str, tuple[int, ...]]
    state: list[tuple[int, ...]]
    bf16_state: tuple[tuple[int, ...], ...] = ()  # It follows the rest.
    weights: Callable[..., torch.Tensor] = fp32  # Makes a parameter as the authors keep it.

    def arguments(self, sessions: int, tokens: int) -> Arguments:
        return {
            "inputs": {name: bf16(sessions, tokens, *shape) for name, shape in self.inputs.items()},
            "parameters": {name: self.weights(*shape) for name, shape in self.parameters.items()},
            "state": tuple(fp32(sessions, *shape) for shape in self.state)
            + tuple(bf16(sessions, *shape) for shape in self.bf16_state),
        }

    def prepared(self, sessions: int, tokens: int) -> Arguments:
        return {"call": self.prepare(**self.arguments(sessions, tokens))}

    def cases(self, phase: str, sizes: Sizes) -> Iterator[Case]:
        """Their gates and norms are launches of their own, so the kernel is also timed alone."""
        token = sum(map(math.prod, self.inputs.values())) + self.outputs
        state_bytes = 4 * sum(map(math.prod, self.state)) + 2 * sum(map(math.prod, self.bf16_state))
        for size, (sessions, tokens) in sizes.items():
            name = f"{self.family} {phase} {self.shape} {size}"
            least_bytes = sessions * (2 * tokens * token + 2 * state_bytes)
            yield Case(
                name,
                self.peer,
                least_bytes,
                lambda **arguments: self.prepare(**arguments)(),
                partial(self.arguments, sessions, tokens),
            )
            yield Case(
                name,
                f"{self.peer} kernel alone",
                least_bytes,
                lambda call: call(),
                partial(self.prepared, sessions, tokens),
            )


def rwkv7_layer(heads: int) -> LowRankLayer:
    vector = (heads, LOW_RANK_VALUE_DIM)
    return LowRankLayer(
        authors.rwkv7,
        "rwkv7",
        f"H={heads}",
        "fla",
        outputs=math.prod(vector),
        inputs=dict.fromkeys("rkvwa", vector),
        parameters={"k_k": vector, "k_a": vector},
        state=[(*vector, LOW_RANK_VALUE_DIM)],
        weights=bf16,
    )


def mamba3_layer(heads: int) -> LowRankLayer:
    values, angles, bias = (heads, LOW_RANK_VALUE_DIM), KEY_DIM // 4, (heads, 1, KEY_DIM)
    return LowRankLayer(
        authors.mamba3,
        "mamba3",
        f"H={heads}",
        "mamba_ssm",
        outputs=math.prod(values),
        inputs={"x": values, "B": (1, KEY_DIM), "C": (1, KEY_DIM), "angles": (angles,)}
        | dict.fromkeys(("dt", "A", "trap"), (heads,)),
        parameters={"dt_bias": (heads,), "D": (heads,), "B_bias": bias, "C_bias": bias},
        state=[(heads, angles), (*values, KEY_DIM), (heads, KEY_DIM), values],
    )


def mamba3_mimo_layer(heads: int, rank: int) -> LowRankLayer:
    layer = mamba3_layer(heads)
    angles, matrix, _, last_value = layer.state
    return replace(
        layer,
        prepare=authors.mamba3_mimo,
        shape=f"H={heads} R={rank}",
        outputs=rank * layer.outputs,
        inputs=layer.inputs | dict.fromkeys("BC", (rank, 1, KEY_DIM)),
        parameters=layer.parameters
        | dict.fromkeys(("B_bias", "C_bias"), (heads, rank, KEY_DIM))
        | {"mimo_x": (heads, rank, LOW_RANK_VALUE_DIM)},
        state=[angles, matrix],
        bf16_state=((rank, heads, KEY_DIM), last_value),
    )


def mamba3_decode() -> Iterator[Case]:
    for layer in (mamba3_layer(64), mamba3_mimo_layer(64, rank=4)):
        yield from layer.cases("decode", DECODE_SIZES)


GROUPS: dict[str, Callable[[], Iterator[Case]]] = {
    "kda-decode": kda_decode,
    "gdn-decode": gdn_decode,
    "ssd-decode": ssd_decode,
    "gla-decode": gla_decode,
    "mamba1-decode": mamba1_decode,
    "rwkv7-decode": partial(rwkv7_layer(64).cases, "decode", DECODE_SIZES),
    "mamba3-decode": mamba3_decode,
    "gdn-draft": lambda: iter(()),
    "ssd-draft": lambda: iter(()),
    "ssd-prefill": ssd_prefill,
    "mamba1-prefill": lambda: iter(()),  # mamba_ssm has no Triton kernel for it.
    "rwkv7-prefill": partial(rwkv7_layer(32).cases, "prefill", PREFILL_SIZES),
    "mamba3-prefill": partial(mamba3_layer(64).cases, "prefill", PREFILL_SIZES),
    "diagonal-prefill": diagonal_prefill,
    "gdn-prefill": gdn_prefill,
    "kda-prefill": partial(kda_prefill, "softplus"),
    "kda-bounded-prefill": partial(kda_prefill, "bounded", safe_gate=True, lower_bound=-5.0),
    "gla-prefill": gla_prefill,
    "simple_gla-prefill": simple_gla_prefill,
}
