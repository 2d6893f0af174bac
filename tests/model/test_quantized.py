"""A quantised checkpoint gives the results that transformers gets from its dequantised weights."""

import pytest
import torch
import transformers
from configs import HYBRID, LFM2, QWEN35, VOCABULARY
from oracle import build, write_random
from quantize import FP8, INT4, compress, rewrite_as_modelopt, rewrite_as_qwen
from served import MIXED, assert_close, random_ids, randomize, serve
from smollm import check_perplexity, download, sample_ids

pytestmark = pytest.mark.usefixtures("without_gpu_kernels")

# Several blocks of 128 each way, the last of them partly full. The rows of q, k and v do not start
# at blocks' edges, and the plain rows of the gates lie between quantised ones.
CONFIG = {
    **QWEN35,
    **HYBRID,
    "hidden_size": 160,
    "intermediate_size": 288,
    "head_dim": 64,
    "linear_value_head_dim": 16,
    "dtype": "float32",
}
IDS = random_ids(90, VOCABULARY)


def check_hidden(folder, model, dtypes=("fp32",)):
    with torch.no_grad():
        expected = model(IDS[None], use_cache=False, output_hidden_states=True).hidden_states[-1][0]
    for dtype in dtypes:
        with (
            serve(folder, "language_model", dtype=dtype) as client,
            client.open("model") as session,
        ):
            hidden = session.append_tokens(IDS, readout="hidden", split=MIXED)["hidden"]
        assert_close(dtype, hidden, expected, {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}[dtype])


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_qwens_fp8(scale_dtype, tmp_path):
    model = write_random(tmp_path, CONFIG)
    rewrite_as_qwen(model, tmp_path, scale_dtype)
    check_hidden(tmp_path, model, ("fp32", "bf16" if scale_dtype == torch.bfloat16 else "fp16"))


@pytest.mark.parametrize("algorithm", ["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"])
def test_modelopts_fp8(algorithm, tmp_path):
    model = write_random(tmp_path, CONFIG)
    rewrite_as_modelopt(model, tmp_path, algorithm)
    check_hidden(tmp_path, model)


SCHEMES = {
    "fp8-tensor": FP8 | {"strategy": "tensor"},
    "fp8-channel": FP8 | {"strategy": "channel"},
    "fp8-block": FP8 | {"strategy": "block", "block_structure": [48, 32]},
    "int4-channel": INT4 | {"strategy": "channel", "symmetric": False},
    "int4-group": INT4 | {"strategy": "group", "group_size": 32},
    "int4-asymmetric": INT4 | {"strategy": "group", "group_size": 16, "symmetric": False},
}


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors(name, tmp_path):
    model = randomize(build(tmp_path, CONFIG))
    compress(model, tmp_path, SCHEMES[name])
    check_hidden(tmp_path, model, ("fp32", "bf16") if "group" in name else ("fp32",))


def test_the_cpu_gives_the_same_bits_on_any_number_of_threads(tmp_path):
    compress(randomize(build(tmp_path, CONFIG)), tmp_path, SCHEMES["int4-group"])

    def hidden(threads):
        with (
            serve(tmp_path, "language_model", "cpu", ["--threads", str(threads)]) as client,
            client.open("model") as session,
        ):
            return session.append_tokens(IDS, readout="hidden", split=MIXED)["hidden"]

    assert torch.equal(hidden(1), hidden(3))


def test_a_packed_head_and_a_size_that_comes_from_a_packed_tensor(tmp_path):
    config = LFM2 | {"full_attn_idxs": [1], "intermediate_size": 96, "block_multiple_of": 32}
    model = randomize(build(tmp_path, config | {"tie_embedding": False}))
    compress(model, tmp_path, SCHEMES["int4-group"], plain=())
    with torch.no_grad():
        expected = model(IDS[None], use_cache=False).logits[0, -1:]
    with serve(tmp_path, "language_model") as client, client.open("model") as session:
        assert_close("logits", session.append_tokens(IDS, readout="logits")["logits"], expected)


# SmolLM2's width of 576 is no multiple of 128.
@pytest.mark.parametrize(
    "weights",
    [SCHEMES["fp8-channel"], SCHEMES["int4-group"] | {"group_size": 64}],
    ids=["fp8", "int4"],
)
def test_a_published_model_has_the_perplexity_of_transformers(weights, tmp_path):
    source = download()
    ids = sample_ids(source, 1024)
    compress(transformers.AutoModelForCausalLM.from_pretrained(source), tmp_path, weights)
    check_perplexity(tmp_path, tmp_path, ids, tolerance=0.01)
