"""Sequences, each test once with unary calls and once on a stream."""

import os
import subprocess

import numpy as np
import pytest
import vectors
from safetensors.numpy import save_file
from sequences import Sequence, after, joined, parameter, refused
from servers import Server, program, write_config, write_identities
from tritonclient.grpc import InferRequestedOutput
from vectors import assert_same_bits, poisoned, relative_error, tokens


def cut(inputs, start, stop):
    return {name: array[start:stop] for name, array in inputs.items()}


def test_a_sequence_gives_the_expected_output(caller):
    sequence, inputs = Sequence(caller, "gdn", 41), vectors.load("gdn", "input")
    results = [
        sequence.append(cut(inputs, 0, 100), start=True, request_id="echo"),
        sequence.append(cut(inputs, 100, 101), request_id="echo"),
        sequence.append(cut(inputs, 101, 131), end=True, request_id="echo"),
    ]
    assert relative_error(joined(results), vectors.load("gdn", "expected")["output"]) < 1e-2
    assert [parameter(result, "rondo_position") for result in results] == [100, 101, 131]
    assert {result.get_response().id for result in results} == {"echo"}
    with refused("REASON_SESSION_CLOSED: session '41'"):
        sequence.position()


HIDDEN = {"hidden": np.random.default_rng(1).normal(size=(20, 64)).astype(np.float32)}
IDS = {"token_ids": np.arange(20, dtype=np.int32)}


@pytest.mark.parametrize(
    ("model", "inputs", "output", "requested"),
    [
        ("simple-gla", vectors.load("simple-gla", "input"), "output", True),
        ("layer", HIDDEN, "output", False),
        ("lm", IDS, "logits", False),
        ("lm", IDS, "logits", True),
        ("lm", IDS, "log_probabilities", True),
        ("lm", IDS, "hidden", True),
    ],
)
def test_every_model_gives_the_native_bits(caller, native, model, inputs, output, requested):
    sequence = Sequence(caller, model)
    sequence.append(cut(inputs, 0, 12), start=True)
    outputs = [InferRequestedOutput(output)] if requested else None
    result = sequence.append(cut(inputs, 12, 20), end=True, outputs=outputs)

    native(model, sequence.id, cut(inputs, 0, 12))
    flags = ["--readout", output] if model == "lm" else []
    expected = native(model, sequence.id, cut(inputs, 12, 20), *flags)
    assert [tensor.name for tensor in result.get_response().outputs] == [output]
    assert_same_bits(result.as_numpy(output), expected[output])


def test_a_sequence_is_a_native_session(sequence, native, decoded):
    sequence.append(tokens(0, 1), start=True)
    native("kda", sequence.id, tokens(1, 2), "--position", "1")
    assert_same_bits(sequence.append(tokens(2, 3)).as_numpy("output"), decoded[2:3])


def test_a_start_leaves_a_native_session_alone(sequence, native, rondo, decoded):
    native("kda", sequence.id, tokens(0, 1))
    for step in ({"start": True}, {}, {"end": True}):  # perf_analyzer carries on after a refusal.
        with refused("REASON_SESSION_EXISTS"):
            sequence.append(tokens(40, 41), **step)
    result = native("kda", sequence.id, tokens(1, 2), "--position", "1")
    assert_same_bits(result["output"], decoded[1:2])

    rondo("close", "kda", sequence.id)
    sequence.append(tokens(0, 1), start=True)
    assert sequence.position() == 1


@pytest.mark.parametrize("saved", [False, True])
def test_a_start_replaces_a_live_sequence(sequence, rondo, decoded, saved):
    old = sequence.append(tokens(40, 50), start=True)
    if saved:
        rondo("save", "kda", sequence.id)
    new = sequence.append(tokens(0, 1), start=True)
    assert_same_bits(new.as_numpy("output"), decoded[:1])
    assert parameter(new, "rondo_epoch") != parameter(old, "rondo_epoch")


@pytest.mark.parametrize("control", [{}, {"start": True}, {"end": True}])
@pytest.mark.parametrize(
    ("inputs", "why"),
    [
        (poisoned(tokens(1, 4), 2), "REASON_BAD_VALUE: tensor 'v' has nan at token 2"),
        ({"q": tokens(1, 2)["q"]}, "REASON_BAD_TENSOR: tensor 'k' is missing"),
        ({"q": np.zeros(1, np.float64)}, "REASON_BAD_TENSOR: .* datatype 'FP64'"),
        ({"q": np.zeros(1 << 18, np.float32)}, "REASON_TOO_LARGE: .*max_message_bytes"),
    ],
)
def test_refused_tensors_leave_the_sequence_as_it_was(sequence, decoded, inputs, why, control):
    sequence.append(tokens(0, 1), start=True)
    with refused(why):
        sequence.append(inputs, **control)
    assert_same_bits(sequence.append(tokens(1, 2), end=True).as_numpy("output"), decoded[1:2])


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"sequence_start": False}, "REASON_UNKNOWN_SESSION"),
        ({"sequence_id": 0}, "needs a sequence_id"),
        ({"sequence_id": "x" * 257}, "1 to 256 bytes"),
        ({"model_name": "nothing"}, "REASON_UNKNOWN_MODEL"),
        ({"model_version": "2"}, "unknown model version '2'"),
        ({"outputs": [InferRequestedOutput("logits")]}, "unknown output 'logits'"),
        ({"outputs": [InferRequestedOutput("output")] * 2}, "2 outputs are requested"),
        ({"outputs": [InferRequestedOutput("output", class_count=1)]}, "classification"),
        ({"parameters": {"rondo_postion": 0}}, "unknown parameter 'rondo_postion'"),
        ({"parameters": {"rondo_position": 0}}, "go together"),
        ({"parameters": {"rondo_request_id": "a"}, "sequence_start": False}, "go together"),
        ({"parameters": {"rondo_request_id": 7}}, "rondo_request_id must be a string"),
        ({"parameters": {"rondo_position": -1}}, "rondo_position must be an integer"),
        ({"parameters": {str(n): n for n in range(2000)}}, "REASON_TOO_LARGE: .* fields"),
    ],
)
def test_a_bad_request_names_its_cause(sequence, change, why):
    with refused(why):
        sequence.caller.infer(**sequence.request(tokens(0, 1), start=True) | change)
    with refused("REASON_UNKNOWN_SESSION"):
        sequence.position()


def test_rondos_parameters_make_a_request_run_exactly_once(sequence, decoded):
    start = {"start": True, "parameters": {"rondo_request_id": "a"}}
    first = sequence.append(tokens(0, 1), **start)
    second = sequence.append(tokens(1, 2), parameters=after(first, "b"))
    retries = [
        sequence.append(tokens(0, 1), **start),
        sequence.append(tokens(1, 2), parameters=after(first, "b")),
    ]
    assert all(parameter(retry, "rondo_replayed") for retry in retries)
    assert_same_bits(joined(retries), decoded[:2])
    with refused(r"REASON_WRONG_POSITION: .*\[position 2, epoch \d+\]"):
        sequence.append(tokens(1, 2), parameters=after(first, "c"))

    end = {"end": True, "parameters": after(second, "d")}
    assert_same_bits(sequence.append(tokens(2, 3), **end).as_numpy("output"), decoded[2:3])
    for late in start, end:
        with refused("REASON_SESSION_CLOSED"):
            sequence.append(tokens(0, 1), **late)
    sequence.append(tokens(0, 5), start=True)
    with refused("REASON_SESSION_EXISTS"):
        sequence.append(tokens(0, 1), **start)
    with refused("REASON_WRONG_EPOCH"):
        sequence.append(tokens(2, 3), **end)
    assert sequence.position() == 5


def test_a_sequence_survives_a_restart_and_a_crash_is_reported(connect, tmp_path, decoded):
    config = write_config(tmp_path, [vectors.model("kda")], save_interval_seconds=0)
    with Server("--config", config, "--state-dir", tmp_path / "state") as server:
        with connect(server.address) as caller:
            Sequence(caller, "kda", 1).append(tokens(0, 1), start=True)
            server.restart(clean=True)
        with connect(server.address) as caller:
            result = Sequence(caller, "kda", 1).append(tokens(1, 2))
            assert_same_bits(result.as_numpy("output"), decoded[1:2])
            server.restart(clean=False)
        with connect(server.address) as caller:
            sequence = Sequence(caller, "kda", 1)
            with refused(r"REASON_ROLLED_BACK: .*\[position 1, epoch \d+\]") as refusal:
                sequence.append(tokens(2, 3))
            epoch = int(refusal.value.message().rstrip("]").split()[-1])
            place = {"rondo_position": 1, "rondo_epoch": epoch, "rondo_request_id": "a"}
            results = [sequence.append(tokens(1, 2), parameters=place)]
            results += [sequence.append(tokens(2, 3))]
            assert_same_bits(joined(results), decoded[1:3])


def test_a_start_replaces_a_lost_sequence_but_no_lost_native_session(connect, tmp_path):
    config = write_config(tmp_path, [vectors.model("kda")], save_interval_seconds=0)
    save_file(tokens(0, 1), tmp_path / "in.safetensors")
    with Server("--config", config, "--state-dir", tmp_path / "state") as server:
        command = [program("rondo"), "append", "--server", server.address, "--session", "1"]
        command += ["--input", tmp_path / "in.safetensors", "--output", tmp_path / "out"]
        subprocess.run(command, check=True, env=os.environ | {"XDG_STATE_HOME": str(tmp_path)})
        with connect(server.address) as caller:
            Sequence(caller, "kda", 2).append(tokens(0, 1), start=True)
            server.restart(clean=False)
        with connect(server.address) as caller:
            with refused("REASON_SESSION_EXISTS: .* is not a sequence"):
                Sequence(caller, "kda", 1).append(tokens(0, 1), start=True)
            Sequence(caller, "kda", 2).append(tokens(0, 1), start=True)


def test_a_result_that_is_not_finite_is_refused(caller):
    sequence = Sequence(caller, "layer")
    sequence.append({"hidden": np.ones((1, 64), np.float32)}, start=True)
    with refused(r"REASON_NOT_FINITE: .*\[position 1, "):
        sequence.append({"hidden": np.full((1, 64), 1e20, np.float32)})
    assert sequence.position() == 1


def test_identities_and_quotas_apply(connect, tmp_path):
    secrets = {name: name * 8 for name in ("ada", "bob")}
    identities = [{"name": n, "tokens": [s], "max_sessions": 1} for n, s in secrets.items()]
    file = write_identities(tmp_path, identities)
    config = write_config(tmp_path, [vectors.model("kda")])
    with (
        Server("--config", config, "--identities", file) as server,
        connect(server.address, {"authorization": f"Bearer {secrets['ada']}"}) as ada,
        connect(server.address, {"authorization": f"Bearer {secrets['bob']}"}) as bob,
        connect(server.address) as nobody,
    ):
        assert nobody.client.is_server_ready()
        with refused("UNAUTHENTICATED"):
            nobody.client.get_model_metadata("kda")
        with refused("UNAUTHENTICATED"):
            nobody.receive() if hasattr(nobody, "receive") else Sequence(nobody).position()

        Sequence(ada, "kda", 1).append(tokens(0, 9), start=True)
        Sequence(ada, "kda", 1).append(tokens(0, 3), start=True)
        with refused("REASON_QUOTA_EXCEEDED"):
            Sequence(ada, "kda", 2).append(tokens(0, 1), start=True)
        Sequence(bob, "kda", 1).append(tokens(0, 1), start=True, end=True)
        assert Sequence(ada, "kda", 1).position() == 3
