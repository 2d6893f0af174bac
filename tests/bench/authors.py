"""Three of Rondo's operators, as their authors' GPU kernels compute them.

Each function takes the operator's inputs with [batch, tokens] in front, its parameters and a state.
It applies gates and norms as the authors' layers do, and returns the call of their kernel, which
gives the output and the next state. A single token takes their step kernel, and several their chunk
scan.
"""

import math
from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

Tensors = dict[str, Tensor]
State = tuple[Tensor, ...]
Kernel = Callable[[], tuple[Tensor, State]]

RWKV7_LEAST_LOG_DECAY = -math.exp(-0.5)
MAMBA3_A_FLOOR = 1e-4
MAMBA3_MIMO_CHUNK_ROWS = 64  # Tokens times rank, as the authors recommend.


def rwkv7(inputs: Tensors, parameters: Tensors, state: State) -> Kernel:
    """The state is one tensor, [batch, heads, K, V]."""
    from fla.modules.norm.l2norm import l2_norm
    from fla.ops.rwkv7 import chunk_rwkv7, fused_mul_recurrent_rwkv7
    from fla.ops.rwkv7.fused_k_update import fused_k_rwkv7

    r, k, v = (inputs[name] for name in "rkv")
    w, a = RWKV7_LEAST_LOG_DECAY * inputs["w"].sigmoid(), inputs["a"].sigmoid()
    k_k, k_a = (parameters[name].to(k.dtype) for name in ("k_k", "k_a"))
    kk = l2_norm(k * k_k)
    k = fused_k_rwkv7(k.flatten(2), a.flatten(2), k_a.flatten()).view_as(k)
    options = {"initial_state": state[0], "output_final_state": True}
    if r.shape[1] == 1:
        kernel, erasure = fused_mul_recurrent_rwkv7, (kk, a)
    else:
        kernel, erasure = chunk_rwkv7, (-kk, kk * a)
        options |= {"safe_gate": True, "lower_bound": RWKV7_LEAST_LOG_DECAY}

    def run() -> tuple[Tensor, State]:
        output, matrix = kernel(r, w, k, v, *erasure, **options)
        return output, (matrix,)

    return run


def mamba3_arguments(inputs: Tensors, parameters: Tensors) -> tuple[Tensors, Tensors]:
    """For both forms: the vectors, and the gates, which a scan takes as [batch, heads, tokens]."""
    x = inputs["x"]
    dt = functional.softplus(inputs["dt"] + parameters["dt_bias"])
    log_decay = -functional.softplus(inputs["A"].float()).clamp_min(MAMBA3_A_FLOOR) * dt
    by_head = {"ADT": log_decay, "DT": dt, "Trap": inputs["trap"]}
    angles = inputs["angles"][:, :, None].expand(-1, -1, x.shape[2], -1)
    return {"Q": inputs["C"], "K": inputs["B"], "V": x, "Angles": angles}, by_head


def mamba3(inputs: Tensors, parameters: Tensors, state: State) -> Kernel:
    """Single-input. The state is the angles, the matrix, the last key and the last value."""
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_combined import mamba3_siso_combined
    from mamba_ssm.ops.triton.mamba3.mamba3_siso_step import mamba3_siso_step

    by_token, by_head = mamba3_arguments(inputs, parameters)
    fixed = {
        "Q_bias": parameters["C_bias"][:, 0],
        "K_bias": parameters["B_bias"][:, 0],
        "D": parameters["D"],
        "Input_States": state,
    }

    def step() -> tuple[Tensor, State]:
        token = {name: tensor[:, 0] for name, tensor in (by_token | by_head).items()}
        output, after = mamba3_siso_step(**token, **fixed)
        return output[:, None], tuple(after)

    def scan() -> tuple[Tensor, State]:
        tokens = by_token | {name: tensor.transpose(1, 2) for name, tensor in by_head.items()}
        output, *after = mamba3_siso_combined(**tokens, **fixed, return_final_states=True)
        return output, tuple(after)

    return step if inputs["x"].shape[1] == 1 else scan


def mamba3_mimo(inputs: Tensors, parameters: Tensors, state: State) -> Kernel:
    """Multi-input. Like Rondo's operator, both kernels leave the ranks ungated and apart."""
    if inputs["x"].shape[1] == 1:
        return mamba3_mimo_step(inputs, parameters, state)
    return mamba3_mimo_scan(inputs, parameters, state)


def mamba3_mimo_step(inputs: Tensors, parameters: Tensors, state: State) -> Kernel:
    """In CuTe DSL. The state is the angles, the matrix, the last keys and the last value."""
    from mamba_ssm.ops.cute.mamba3.mamba3_step_fn import mamba3_step_fn
    from mamba_ssm.ops.triton.mamba3.mamba3_mimo_rotary_step import apply_rotary_qk_inference_fwd

    angles, matrix, last_keys, last_value = state
    token = {name: tensor[:, 0] for name, tensor in inputs.items()}
    x = token["x"]
    dt = functional.softplus(token["dt"] + parameters["dt_bias"])
    decay_rate = -functional.softplus(token["A"].float()).clamp_min(MAMBA3_A_FLOOR)
    by_rank = {name: parameters[name].transpose(0, 1) for name in ("C_bias", "B_bias", "mimo_x")}
    queries, keys, angles = apply_rotary_qk_inference_fwd(
        q=token["C"].expand_as(last_keys),
        k=token["B"].expand_as(last_keys),
        angle_state=angles,
        angle_proj=token["angles"][:, None].expand_as(angles),
        dt=dt,
        bias_q=by_rank["C_bias"],
        bias_k=by_rank["B_bias"],
        rotate_pairwise=False,
    )
    arguments = {"A": decay_rate, "B": keys, "C": queries, "D": parameters["D"], "x": x, "dt": dt}
    arguments |= {"trap": token["trap"].sigmoid(), "xproj": by_rank["mimo_x"].contiguous()}

    def step() -> tuple[Tensor, State]:
        output = x.new_empty(*keys.shape[:-1], x.shape[-1])
        mamba3_step_fn(matrix, last_keys, last_value, **arguments, out=output, num_warps=4)
        return output[:, None], (angles, matrix, keys, x)

    return step


def mamba3_mimo_scan(inputs: Tensors, parameters: Tensors, state: State) -> Kernel:
    """In TileLang. It always starts from zero, and leaves the state alone."""
    from mamba_ssm.ops.tilelang.mamba3.mamba3_mimo import mamba3_mimo as kernel

    by_token, by_head = mamba3_arguments(inputs, parameters)
    by_token["Angles"] = by_token["Angles"].float()
    _, rank, key_dim = parameters["B_bias"].shape
    fixed = {
        "Q_bias": parameters["C_bias"],
        "K_bias": parameters["B_bias"],
        "MIMO_V": parameters["mimo_x"],
        "D": parameters["D"],
        "chunk_size": MAMBA3_MIMO_CHUNK_ROWS // rank,
        "rotary_dim_divisor": key_dim // inputs["angles"].shape[-1],
        "dtype": inputs["x"].dtype,
    }

    def scan() -> tuple[Tensor, State]:
        tokens = by_token | {name: tensor.transpose(1, 2) for name, tensor in by_head.items()}
        return kernel(**tokens, **fixed, Z=None, MIMO_Z=None, MIMO_Out=None), state

    return scan


def mamba1(inputs: Tensors, parameters: Tensors, state: State) -> Kernel:
    """Only a step, for one head. It updates the state, [batch, V, K], in place."""
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update

    token = {name: inputs[name][:, 0, 0] for name in ("x", "dt", "B", "C")}
    fixed = {name: parameters[name][0] for name in ("D", "dt_bias")}
    fixed["A"] = -parameters["A_log"][0].exp()

    def step() -> tuple[Tensor, State]:
        output = selective_state_update(state[0], **token, **fixed, dt_softplus=True)
        return output[:, None, None], state

    return step
