"""Writes quantised checkpoints: with compressed-tensors itself, or in the other FP8 layouts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

FP8 = {"type": "float", "num_bits": 8}
INT4 = {"type": "int", "num_bits": 4}

# As in published checkpoints, so that one product has both quantised and plain rows.
PLAIN = ("lm_head", "in_proj_a", "in_proj_b")


def tiles_of(weight, rows, columns):
    """As [tiles down, rows, tiles across, columns], padded with zeros."""
    padded = torch.nn.functional.pad(
        weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
    )
    return padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))


def compress(model, folder, weights, plain=PLAIN):
    """Rounds to nearest, with each scale from its weights' extremes.

    The model is left compressed, and widens its weights again when it is next called.
    """
    # tools/test_models.sh installs it, but a machine that runs the GPU's bundle may lack it.
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = QuantizationConfig(config_groups=groups, ignore=[f"re:.*{name}$" for name in plain])
    apply_quantization_config(model, config)
    for module in model.modules():
        if not hasattr(module, "weight_scale"):
            continue
        args, (rows, columns) = module.quantization_scheme.weights, module.weight.shape
        tile = {
            "tensor": (rows, columns),
            "channel": (1, columns),
            "group": (1, args.group_size),
            "block": args.block_structure,
        }[args.strategy]
        tiles = tiles_of(module.weight.data, *tile)
        scale, zero_point = calculate_qparams(tiles.amin((1, 3)), tiles.amax((1, 3)), args)
        module.weight_scale.data.copy_(scale.view_as(module.weight_scale))
        module.weight_zero_point.data.copy_(zero_point.view_as(module.weight_zero_point))
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def _rewrite_in_fp8(model, folder, tile, tensors_beside):
    """Rewrites the saved model, and leaves in `model` the weights that the file then stands for."""
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear) or name.endswith(PLAIN):
            continue
        rows, columns = module.weight.shape
        tiles = tiles_of(module.weight.data, tile[0] or rows, tile[1] or columns)
        # With some room, since rounding may lower it.
        scale = (tiles.abs().amax((1, 3), keepdim=True) / 440).bfloat16().float()
        codes = (tiles / scale).to(torch.float8_e4m3fn)

        def untiled(x, rows=rows, columns=columns):
            return x.flatten(2).flatten(0, 1)[:rows, :columns].contiguous()

        module.weight.data = untiled(codes.float() * scale)
        stored = {"weight": untiled(codes), **tensors_beside(scale)}
        tensors |= {f"{name}.{key}": value for key, value in stored.items()}
    save_file(tensors, folder / "model.safetensors")


def rewrite_as_qwen(model, folder, scale_dtype):
    def beside(scale):
        return {"weight_scale_inv": scale[:, 0, :, 0].to(scale_dtype)}

    _rewrite_in_fp8(model, folder, (128, 128), beside)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))


def rewrite_as_modelopt(model, folder, algorithm):
    tiles = {"FP8": (0, 0), "FP8_PER_CHANNEL_PER_TOKEN": (1, 0), "FP8_PB_WO": (128, 128)}

    def beside(scale):
        stored = scale if algorithm == "FP8_PB_WO" else scale.squeeze()
        return {"weight_scale": stored, "input_scale": torch.tensor(0.02)}

    _rewrite_in_fp8(model, folder, tiles[algorithm], beside)
    settings = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
