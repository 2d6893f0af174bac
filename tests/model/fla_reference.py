"""FLA's GatedDeltaNet, GLA and Mamba-2 in plain PyTorch: float64, one token at a time."""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional


class Reference:
    embedding = "model.embeddings"

    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        self.tensors = {name: tensor.double() for name, tensor in tensors.items()}

    def hidden(self, ids):
        if self.config["model_type"] == "mamba2":
            return self._mamba2_hidden(ids)
        mixer = {"gated_deltanet": self._delta_net, "gla": self._gla}[self.config["model_type"]]
        x = self.tensors["model.embeddings.weight"][ids]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}."
            y = self._norm(layer + "attn_norm", x)
            if group := self._attention_group(index):
                x = x + self._attention(layer + "attn.", y, group)
            else:
                x = x + mixer(layer + "attn.", y)
            x = x + self._mlp(layer + "mlp.", self._norm(layer + "mlp_norm", x))
        return self._norm("model.norm", x)

    def logits(self, ids):
        tied = "backbone.embeddings" if self.config["model_type"] == "mamba2" else self.embedding
        head = tied if self.config["tie_word_embeddings"] else "lm_head"
        return self._linear(head, self.hidden(ids))

    def _linear(self, name, x):
        return functional.linear(
            x, self.tensors[name + ".weight"], self.tensors.get(name + ".bias")
        )

    def _norm(self, name, x):
        weight = self.tensors[name + ".weight"]
        return functional.rms_norm(x, weight.shape, weight, self.config.get("norm_eps", 1e-6))

    def _mlp(self, mlp, x):
        gate, up = self._linear(mlp + "gate_proj", x), self._linear(mlp + "up_proj", x)
        return self._linear(mlp + "down_proj", functional.silu(gate) * up)

    def _feature(self, mixer, letter, x):
        x = self._linear(f"{mixer}{letter}_proj", x)
        return self._convolve(f"{mixer}{letter}_conv1d", x) if self.config["use_short_conv"] else x

    def _convolve(self, name, x):
        filters, bias = self.tensors[name + ".weight"], self.tensors.get(name + ".bias")
        past = functional.pad(x.T, (filters.shape[-1] - 1, 0))
        return functional.silu(functional.conv1d(past, filters, bias, groups=len(filters)).T)

    def _finish(self, mixer, norm, gated, outputs, x):
        y = self._norm(mixer + norm, torch.stack(outputs)).flatten(1)
        if gated:
            gate = self._linear(mixer + "g_proj", x)
            sigmoid = self.config.get("output_gate_activation") == "sigmoid"
            y = y * (gate.sigmoid() if sigmoid else functional.silu(gate))
        return self._linear(mixer + "o_proj", y)

    def _delta_net(self, mixer, x):
        key_heads = self.config["num_heads"]
        heads = self.config.get("num_v_heads") or key_heads
        q, k = (_heads(self._feature(mixer, letter, x), key_heads, heads) for letter in "qk")
        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        v = _heads(self._feature(mixer, "v", x), heads, heads)
        beta = self._linear(mixer + "b_proj", x).sigmoid()
        if self.config.get("allow_neg_eigval"):
            beta = 2 * beta
        step = functional.softplus(
            self._linear(mixer + "a_proj", x) + self.tensors[mixer + "dt_bias"]
        )
        decay = (-self.tensors[mixer + "A_log"].exp() * step).exp()

        state, outputs = x.new_zeros(heads, k.shape[-1], v.shape[-1]), []
        for t in range(len(x)):
            state = state * decay[t, :, None, None]
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], k[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / k.shape[-1] ** 0.5)
        return self._finish(mixer, "o_norm", self.config.get("use_gate", True), outputs, x)

    def _gla(self, mixer, x):
        heads = self.config["num_heads"]
        kv_heads = self.config.get("num_kv_heads") or heads
        q = _heads(self._feature(mixer, "q", x), heads, heads)
        k, v = (_heads(self._feature(mixer, letter, x), kv_heads, heads) for letter in "kv")
        gate = self._linear(mixer + "gk_proj.1", self._linear(mixer + "gk_proj.0", x))
        log_decay = functional.logsigmoid(_heads(gate, kv_heads, heads)) / 16
        if self.config.get("clamp_min") is not None:
            log_decay = log_decay.clamp_min(self.config["clamp_min"])

        state, outputs = x.new_zeros(heads, k.shape[-1], v.shape[-1]), []
        for t in range(len(x)):
            state = state * log_decay[t, :, :, None].exp() + torch.einsum("hk,hv->hkv", k[t], v[t])
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state) / k.shape[-1] ** 0.5)
        norm = "g_norm" if mixer + "g_norm.weight" in self.tensors else "g_norm_swish_gate"
        return self._finish(mixer, norm, self.config.get("use_output_gate", True), outputs, x)

    def _attention_group(self, index):
        groups = self.config.get("attn") or []
        groups = [groups] if isinstance(groups, dict) else groups
        return next((group for group in groups if index in group["layers"]), None)

    def _attention(self, block, x, group):
        heads = group["num_heads"]
        kv_heads = group.get("num_kv_heads") or heads
        q = _heads(self._linear(block + "q_proj", x), heads, heads)
        k, v = (_heads(self._linear(f"{block}{y}_proj", x), kv_heads, heads) for y in "kv")
        channels = group.get("rotary_dim") or q.shape[-1]
        q, k = (rotate(y, channels, group.get("rope_theta", 1e4)) for y in (q, k))
        y = self._attend(q, k, v, group.get("window_size") or len(x))
        return self._linear(block + "o_proj", y)

    @staticmethod
    def _attend(q, k, v, window):
        outputs = []
        for t in range(len(q)):
            seen = slice(max(t + 1 - window, 0), t + 1)
            scores = torch.einsum("hd,shd->hs", q[t], k[seen]) / q.shape[-1] ** 0.5
            outputs.append(torch.einsum("hs,shd->hd", scores.softmax(-1), v[seen]))
        return torch.stack(outputs).flatten(1)

    def _mamba2_hidden(self, ids):
        x = self.tensors["backbone.embeddings.weight"][ids]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"backbone.layers.{index}."
            x = x + self._mamba2(layer + "mixer.", self._norm(layer + "norm", x))
        return self._norm("backbone.norm_f", x)

    def _mamba2(self, mixer, x):
        heads, groups = self.config["num_heads"], self.config["n_groups"]
        inner, shared = heads * self.config["head_dim"], groups * self.config["state_size"]
        z, xbc, dt = self._linear(mixer + "in_proj", x).split([inner, inner + 2 * shared, heads], 1)
        v, k, q = self._convolve(mixer + "conv1d", xbc).split([inner, shared, shared], 1)
        v, k, q = _heads(v, heads, heads), _heads(k, groups, heads), _heads(q, groups, heads)
        dt = functional.softplus(dt + self.tensors[mixer + "dt_bias"]).clamp(
            *self.config["dt_limit"]
        )
        decay = (-self.tensors[mixer + "A_log"].exp() * dt).exp()

        state, outputs = x.new_zeros(heads, k.shape[-1], v.shape[-1]), []
        for t in range(len(x)):
            state = state * decay[t, :, None, None] + torch.einsum(
                "h,hk,hv->hkv", dt[t], k[t], v[t]
            )
            outputs.append(torch.einsum("hk,hkv->hv", q[t], state))
        y = (torch.stack(outputs) + self.tensors[mixer + "D"][:, None] * v).flatten(1)

        def norm(y):
            if not self.config["rmsnorm"]:
                return y
            y = y.unflatten(1, (groups, -1))
            y = functional.rms_norm(y, y.shape[-1:], eps=self.config["norm_eps"])
            return y.flatten(1) * self.tensors[mixer + "norm.weight"]

        gate = functional.silu(z)
        y = norm(y) * gate if self.config["norm_before_gate"] else norm(y * gate)
        return self._linear(mixer + "out_proj", y)


def rotate(x, channels, theta):
    """Of [tokens, heads, channels]. Channels j and j + channels / 2 are one complex number."""
    half = channels // 2
    angles = torch.arange(len(x))[:, None, None] * theta ** -(torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:channels]) * (1j * angles).exp()
    return torch.cat([turned.real, turned.imag, x[..., channels:]], -1)


def _heads(x, stored, wanted):
    """Splits the last dimension into heads, and repeats each of them in place."""
    return x.unflatten(-1, (stored, -1)).repeat_interleave(wanted // stored, dim=1)
