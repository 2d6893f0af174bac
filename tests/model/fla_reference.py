"""FLA's GatedDeltaNet and GLA language models in plain PyTorch: float64, one token at a time."""

import json

import torch
from safetensors.torch import load_file
from torch.nn import functional


class Reference:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        self.tensors = {name: tensor.double() for name, tensor in tensors.items()}

    def hidden(self, ids):
        mixer = {"gated_deltanet": self._delta_net, "gla": self._gla}[self.config["model_type"]]
        x = self.tensors["model.embeddings.weight"][ids]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}."
            x = x + mixer(layer + "attn.", self._norm(layer + "attn_norm", x))
            x = x + self._mlp(layer + "mlp.", self._norm(layer + "mlp_norm", x))
        return self._norm("model.norm", x)

    def logits(self, ids):
        head = "model.embeddings" if self.config["tie_word_embeddings"] else "lm_head"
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
        if not self.config["use_short_conv"]:
            return x
        filters = self.tensors[f"{mixer}{letter}_conv1d.weight"]
        past = functional.pad(x.T, (filters.shape[-1] - 1, 0))
        return functional.silu(functional.conv1d(past, filters, groups=len(filters)).T)

    def _finish(self, mixer, norm, gated, outputs, x):
        y = self._norm(mixer + norm, torch.stack(outputs)).flatten(1)
        if gated:
            y = y * functional.silu(self._linear(mixer + "g_proj", x))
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


def _heads(x, stored, wanted):
    """Splits the last dimension into heads, and repeats each of them in place."""
    return x.unflatten(-1, (stored, -1)).repeat_interleave(wanted // stored, dim=1)
