"""Requests that are pipelined, and messages that tritonclient's Python API does not make."""

import time
from contextlib import closing

import grpc
import numpy as np
import pytest
import vectors
from channels import narrow_channel
from sequences import Sequence, Unary, joined, parameter, refused
from tritonclient.grpc import service_pb2, service_pb2_grpc
from vectors import assert_same_bits, poisoned, tokens


def settled_position(sequence):
    """Waits until the position stands still. It may yet move, so callers must allow for that."""
    before, position = None, sequence.position()
    while position != before:
        time.sleep(0.3)
        before, position = position, sequence.position()
    return position


def test_replies_keep_the_order_of_requests(stream, decoded):
    """Each id is used three times without a pause: ended, then abandoned, then ended again."""
    sequences = [Sequence(stream) for _ in range(3)]
    plan = [(use, t, s) for use in range(3) for t in range(20) for s in range(3)]
    for use, t, s in plan:
        end = t == 19 and use != 1
        sequences[s].send(tokens(t, t + 1), start=t == 0, end=end, request_id=f"{use} {t} {s}")
    for use, t, s in plan:
        result = stream.receive()
        assert result.get_response().id == f"{use} {t} {s}"
        assert_same_bits(result.as_numpy("output"), decoded[t : t + 1])


def test_a_refusal_keeps_its_place_and_the_stream_goes_on(stream, decoded):
    sequence = Sequence(stream)
    sequence.send(tokens(0, 1), start=True)
    sequence.send(poisoned(tokens(1, 2), 0))
    sequence.send(tokens(1, 2), model_version="2")
    sequence.send(tokens(1, 2), enable_empty_final_response=True)
    first = stream.receive()
    with refused(r"REASON_BAD_VALUE.*\[position 1,"):
        stream.receive()
    with refused("REASON_UNKNOWN_MODEL"):
        stream.receive()
    last = stream.receive()
    assert_same_bits(joined([first, last]), decoded[:2])
    assert parameter(last, "triton_final_response")


def test_a_cancelled_stream_commits_a_prefix_of_its_requests(stream, address):
    sequence = Sequence(stream)
    for t in range(80):
        sequence.send(tokens(t, t + 1), start=t == 0)
    stream.receive()
    stream.client.stop_stream(cancel_requests=True)
    with closing(Unary(address)) as sequence.caller:
        settled_position(sequence)
        probed = sequence.append(tokens(82, 83))
        twin = Sequence(sequence.caller)
        for t in range(parameter(probed, "rondo_position") - 1):
            twin.append(tokens(t, t + 1), start=t == 0)
        assert_same_bits(probed.as_numpy("output"), twin.append(tokens(82, 83)).as_numpy("output"))


@pytest.fixture
def channel(address):
    with narrow_channel(address) as channel:
        yield channel


def message(model, sequence_id, arrays, start=True):
    """With typed contents."""
    request = service_pb2.ModelInferRequest(model_name=model)
    request.parameters["sequence_id"].string_param = sequence_id
    request.parameters["sequence_start"].bool_param = start
    for name, array in arrays.items():
        datatype, field = ("INT32", "int") if array.dtype == np.int32 else ("FP32", "fp32")
        tensor = request.inputs.add(name=name, datatype=datatype, shape=array.shape)
        getattr(tensor.contents, f"{field}_contents").extend(array.flatten().tolist())
    return request


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("diagonal", vectors.load("diagonal", "input")),
        ("lm", {"token_ids": np.array([5, 0, 100], np.int32)}),
    ],
)
def test_typed_contents_give_the_same_bits(channel, native, model, inputs):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    response = stub.ModelInfer(message(model, "typed", inputs))
    [expected] = native(model, "raw", inputs).values()
    assert response.raw_output_contents == [expected.tobytes()]


def test_a_unary_refusal_has_the_native_code_and_metadata(channel):
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    stub.ModelInfer(message("lm", "metadata", {"token_ids": np.array([1, 2], np.int32)}))
    with pytest.raises(grpc.RpcError) as error:
        stub.ModelInfer(message("lm", "metadata", {"token_ids": np.array([101], np.int32)}, False))
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    trailers = dict(error.value.trailing_metadata())
    assert (trailers["rondo-reason"], trailers["rondo-position"]) == ("REASON_BAD_VALUE", "2")


def test_a_malformed_message_does_not_end_the_stream(channel):
    call = channel.stream_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer",
        response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
    )
    good = message("lm", "malformed", {"token_ids": np.array([1], np.int32)})
    surplus = service_pb2.ModelInferRequest(id="surplus", raw_input_contents=[b"1234"])
    surplus.MergeFrom(good)
    replies = list(call(iter([b"\xff", surplus.SerializeToString(), good.SerializeToString()])))
    assert "not a valid ModelInferRequest" in replies[0].error_message
    assert "raw_input_contents has 1 entries" in replies[1].error_message
    assert replies[1].infer_response.id == "surplus"
    assert not replies[2].error_message and replies[2].infer_response.outputs


def test_a_stream_whose_replies_back_up_is_not_read(channel, address):
    inputs, count = vectors.load("diagonal", "input"), 200
    requests = [message("diagonal", "unread", inputs)]
    requests += [message("diagonal", "unread", inputs, start=False)] * (count - 1)
    replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter(requests))
    assert not next(replies).error_message
    with closing(Unary(address)) as caller:
        sequence, length = Sequence(caller, "diagonal", "unread"), len(inputs["m"])
        assert settled_position(sequence) < count // 2 * length
        assert [reply.error_message for reply in replies] == [""] * (count - 1)
        assert sequence.position() == count * length
