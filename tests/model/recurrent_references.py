"""RWKV-7, Mamba-3 and Echo-DSRN in plain PyTorch: float64, one token at a time."""

import math

import torch
from fla_reference import Reference, rotate
from torch.nn import functional


def delayed(x):
    return functional.pad(x, (0, 0, 1, 0))[:-1]


class Rwkv7(Reference):
    def hidden(self, ids):
        x = self.tensors["model.embeddings.weight"][ids]
        if self.config.get("norm_first", True):
            x = self._norm("model.layers.0.pre_norm", x)
        first_value = None
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}."
            y = self._norm(layer + "attn_norm", x)
            y, first_value = self._time_mix(layer + "attn.", y, first_value)
            x = x + y
            y = self._shift(layer + "ffn.x_k", self._norm(layer + "ffn_norm", x))
            y = self._linear(layer + "ffn.key", y).relu().square()
            x = x + self._linear(layer + "ffn.value", y)
        return self._norm("model.norm", x)

    def _norm(self, name, x):
        weight, bias = self.tensors[name + ".weight"], self.tensors.get(name + ".bias")
        return functional.layer_norm(x, weight.shape, weight, bias, self.config["norm_eps"])

    def _shift(self, name, x):
        return x.lerp(delayed(x), self.tensors[name].flatten())

    def _time_mix(self, mixer, x, first_value):
        shifted = {letter: self._shift(f"{mixer}x_{letter}", x) for letter in "rwkvag"}

        def low_rank(letter, activation=torch.clone):
            name = f"{mixer}{letter}_lora.lora."
            return self._linear(name + "2", activation(self._linear(name + "0", shifted[letter])))

        r, k, v = (self._linear(f"{mixer}{y}_proj", shifted[y]) for y in "rkv")
        if first_value is None:
            first_value = v
        else:
            v = v.lerp(first_value, low_rank("v").sigmoid())
        decay = (-math.exp(-0.5) * low_rank("w", torch.tanh).sigmoid()).exp()
        a = low_rank("a").sigmoid()
        erased = k * self.tensors[mixer + "k_k"]
        k = k * (1 + (a - 1) * self.tensors[mixer + "k_a"])
        dim = self.config["head_dim"]
        heads = x.shape[-1] // dim
        r, k, v, decay, a, erased = (
            y.unflatten(1, (heads, -1)) for y in (r, k, v, decay, a, erased)
        )
        erased = functional.normalize(erased, dim=-1)

        state, outputs = x.new_zeros(heads, v.shape[-1], dim), []
        for t in range(len(x)):
            removal = torch.einsum("hi,hj->hij", erased[t], erased[t] * a[t])
            state = state @ (decay[t].diag_embed() - removal) + v[t, :, :, None] * k[t, :, None]
            outputs.append(torch.einsum("hvk,hk->hv", state, r[t]))
        weight, bias = self.tensors[mixer + "g_norm.weight"], self.tensors[mixer + "g_norm.bias"]
        y = torch.stack(outputs).flatten(1)
        y = functional.group_norm(y, heads, weight, bias, dim * self.config["norm_eps"])
        y = y + ((r * k * self.tensors[mixer + "r_k"]).sum(-1, keepdim=True) * v).flatten(1)
        return self._linear(mixer + "o_proj", y * low_rank("g", torch.sigmoid)), first_value


class Mamba3(Reference):
    embedding = "backbone.embeddings"

    def hidden(self, ids):
        x = self.tensors[self.embedding + ".weight"][ids]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"backbone.layers.{index}."
            x = x + self.mixer(layer + "mixer.", self._norm(layer + "norm", x))
        return self._norm("backbone.norm_f", x)

    def mixer(self, mixer, u):
        config, tensors = self.config, self.tensors
        heads, rank, size = tensors[mixer + "B_bias"].shape
        dim, groups = config["head_dim"], config["n_groups"]
        turned = int(size * config["rope_fraction"]) // 2
        widths = [heads * dim] * 2 + [rank * groups * size] * 2 + [heads] * 3 + [turned]
        z, x, b, c, dt, a, trap, angles = self._linear(mixer + "in_proj", u).split(widths, 1)
        dt = functional.softplus(dt + tensors[mixer + "dt_bias"])
        decay = (-functional.softplus(a).clamp_min(config["A_floor"]) * dt).exp()
        angles = (math.pi * angles.tanh()[:, None] * dt[..., None]).cumsum(0)
        turns = (1j * functional.pad(angles, (0, size // 2 - turned))).exp()[:, :, None]

        def key_or_query(letter, y):  # As [tokens, heads, rank, size].
            y = self._norm(f"{mixer}{letter}_norm", y.unflatten(1, (rank, groups, size)))
            y = y.transpose(1, 2).repeat_interleave(heads // groups, 1)
            y = y + tensors[f"{mixer}{letter}_bias"]
            pairs = y.chunk(2, -1) if config["is_mimo"] else (y[..., 0::2], y[..., 1::2])
            # Keys meet only queries, so the order of the channels is free.
            return torch.view_as_real(torch.complex(*pairs) * turns).flatten(-2)

        def by_rank(name, y):
            return y * tensors.get(mixer + name, 1)

        k, q = key_or_query("B", b), key_or_query("C", c)
        x = by_rank("mimo_x", x.unflatten(1, (heads, 1, dim)))
        z = by_rank("mimo_z", z.unflatten(1, (heads, 1, dim)))
        state = last = u.new_zeros(heads, dim, size)
        outputs = []
        for t in range(len(u)):
            alpha, share, step = (y[t, :, None, None] for y in (decay, trap.sigmoid(), dt))
            product = torch.einsum("hrv,hrk->hvk", x[t], k[t])
            state = alpha * (state + (1 - share) * step * last) + share * step * product
            last = product
            outputs.append(torch.einsum("hvk,hrk->hrv", state, q[t]))
        y = torch.stack(outputs) + tensors[mixer + "D"][:, None, None] * x
        if config["is_outproj_norm"]:
            y = functional.rms_norm(y, [dim], eps=config["norm_eps"])
            y = y * tensors[mixer + "norm.weight"].view(heads, 1, dim)
        y = by_rank("mimo_o", y * functional.silu(z)).sum(2)
        return self._linear(mixer + "out_proj", y.flatten(1))


def gated_scan(gates, values):
    state, states = torch.zeros_like(values[0]), []
    for gate, value in zip(gates, values, strict=True):
        states.append(state := state.lerp(value, gate))
    return torch.stack(states)


class Echo(Reference):
    embedding = "model.embedding"

    def hidden(self, ids):
        x = self.tensors[self.embedding + ".weight"][ids]
        for index in range(self.config["num_layers"]):
            block = f"model.blocks.{index}."
            y = self._norm(block + "norm_fast", x)
            x = x + self._memories(block, x, y) + self._window(block + "attn.", y)
        return self._norm("model.final_norm", x)

    def _memories(self, block, residual, x):
        weight, bias = (self.tensors[f"{block}gru_cell.{y}_ih"] for y in ("weight", "bias"))
        gate, _, value = functional.linear(x, weight.squeeze(), bias).chunk(3, -1)
        fast = gated_scan(gate.sigmoid(), value.tanh())
        miss = residual - self._linear(block + "linear_pred", delayed(fast))
        surprise = miss.square().clamp_max(10).mean(-1, keepdim=True)
        sensitivity = functional.softplus(self.tensors[block + "surprise_lambda"])
        gate = self._linear(block + "linear_gate", fast) + surprise * sensitivity
        slow = gated_scan(gate.sigmoid(), self._linear(block + "linear_memory", fast).tanh())
        y = functional.gelu(self._linear(block + "mlp_up", self._norm(block + "norm_ff", fast)))
        return self._linear(block + "mlp_down", y) + self._linear(block + "linear_read", slow)

    def _window(self, attn, x):
        qkv = self._linear(attn + "qkv_proj", x).unflatten(1, (3, self.config["num_heads"], -1))
        q, k, v = qkv.unbind(1)
        q, k = (rotate(y, y.shape[-1], self.config.get("rope_theta", 1e4)) for y in (q, k))
        y = self._attend(q, k, v, self.config.get("window_size", 128))
        return self._linear(attn + "out_proj", y)
