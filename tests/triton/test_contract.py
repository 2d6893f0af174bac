"""Our .proto against Triton's, and the calls that describe the server."""

import subprocess

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from sequences import refused
from tritonclient.grpc import service_pb2
from vectors import ROOT

THEIRS = service_pb2.DESCRIPTOR.pool


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    compiled = tmp_path_factory.mktemp("proto") / "descriptors"
    command = ["protoc", "-I", ROOT / "proto", "-o", compiled, "inference/inference.proto"]
    subprocess.run(command, check=True)
    [file] = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    return descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())


def test_every_method_is_tritons(ours):
    def outline(method):
        types = method.input_type.full_name, method.output_type.full_name
        return types, method.client_streaming, method.server_streaming

    [service] = ours.services_by_name.values()
    assert service.methods
    for method in service.methods:
        assert outline(method) == outline(THEIRS.FindMethodByName(method.full_name))


def test_every_field_and_constant_is_tritons(ours):
    def outline(field):
        named_type = field.message_type or field.enum_type
        return field.number, field.type, field.is_repeated, named_type and named_type.full_name

    messages = list(ours.message_types_by_name.values())
    assert messages
    while messages:
        message = messages.pop()
        messages += message.nested_types
        theirs = THEIRS.FindMessageTypeByName(message.full_name)
        for field in message.fields:
            assert outline(field) == outline(theirs.fields_by_name[field.name]), field.full_name
    assert ours.enum_types_by_name
    for enum in ours.enum_types_by_name.values():
        theirs = THEIRS.FindEnumTypeByName(enum.full_name)
        for value in enum.values:
            assert value.number == theirs.values_by_name[value.name].number


def test_the_server_describes_itself(client):
    assert client.is_server_live() and client.is_server_ready()
    metadata = client.get_server_metadata()
    assert metadata.name == "rondo" and metadata.version
    assert {"sequence", "system_shared_memory"} <= set(metadata.extensions)


@pytest.mark.parametrize(
    ("model", "inputs", "output"),
    [
        ("diagonal", {"m": ("FP32", 200), "g": ("FP32", 200)}, {"output": ("FP32", 200)}),
        ("layer", {"hidden": ("FP32", 64)}, {"output": ("FP32", 64)}),
        ("lm", {"token_ids": ("INT32",)}, {"logits": ("FP32", 101)}),
    ],
)
def test_metadata_and_config_list_the_tensors(client, model, inputs, output):
    assert client.is_model_ready(model) and client.is_model_ready(model, "1")
    metadata = client.get_model_metadata(model, as_json=True)
    config = client.get_model_config(model, as_json=True)["config"]
    assert metadata["name"] == config["name"] == model
    assert config["sequence_batching"] == {"max_sequence_idle_microseconds": "3600000000"}
    for side, expected in ("input", inputs), ("output", output):
        expected = {name: (dtype, -1, *row) for name, (dtype, *row) in expected.items()}
        listed = {t["name"]: (t["datatype"], *map(int, t["shape"])) for t in metadata[side + "s"]}
        assert listed == expected
        listed = {t["name"]: (t["data_type"][5:], *map(int, t["dims"])) for t in config[side]}
        assert listed == expected


@pytest.mark.parametrize(("model", "version"), [("nothing", ""), ("kda", "2")])
def test_an_unknown_model_is_not_found(client, model, version):
    assert not client.is_model_ready(model, version)
    for ask in client.get_model_metadata, client.get_model_config:
        with refused("NOT_FOUND.*unknown model"):
            ask(model, version)
