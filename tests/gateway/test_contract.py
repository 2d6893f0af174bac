"""The server's side of the contract, with the stubs of smg-grpc-proto and no gateway."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import grpc
import pytest
from channels import narrow_channel
from checkpoints import byte_level, write_llama
from google.protobuf import descriptor_pb2, descriptor_pool
from servers import language_model, serve, write_config, write_identities
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc
from vectors import ROOT

import rondo

THEIRS = pb.DESCRIPTOR.pool
TOKENIZER = byte_level()
PROMPT = [1, 2, 3, 4, 5]
LONGEST = 32768


@contextmanager
def engine_at(*flags):
    with serve(*flags) as address, narrow_channel(address) as channel:
        stub = vllm_engine_pb2_grpc.VllmEngineStub(channel)
        stub.address = address
        yield stub


@pytest.fixture(scope="module")
def engine(tiny, tmp_path_factory):
    with engine_at(
        "--config", write_config(tmp_path_factory.mktemp("e"), [language_model(tiny)])
    ) as stub:
        yield stub


def request(prompt=PROMPT, stream=False, id="r", **params):
    params = pb.SamplingParams(**{"max_tokens": 12, **params})
    tokenized = pb.TokenizedInput(input_ids=prompt)
    return pb.GenerateRequest(
        request_id=id, tokenized=tokenized, sampling_params=params, stream=stream
    )


def complete(engine, **fields):
    [response] = engine.Generate(request(**fields))
    return response.complete


@contextmanager
def refused(code, cause):
    with pytest.raises(grpc.RpcError) as refusal:
        yield
    assert (refusal.value.code().name, cause in refusal.value.details()) == (code, True), (
        refusal.value
    )


def test_every_method_and_field_is_smgs(tmp_path):
    def outline_method(method):
        return method.input_type.full_name, method.output_type.full_name, method.server_streaming

    def outline(field):
        named_type = field.message_type and field.message_type.full_name
        return field.number, field.type, field.is_repeated, field.has_presence, named_type

    command = ["protoc", "-I", ROOT / "proto", "-o", tmp_path / "set", "vllm/engine.proto"]
    subprocess.run(command, check=True)
    [file] = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    ours = descriptor_pool.DescriptorPool().AddSerializedFile(file.SerializeToString())
    for method in ours.services_by_name["VllmEngine"].methods:
        assert outline_method(method) == outline_method(THEIRS.FindMethodByName(method.full_name))
    for message in ours.message_types_by_name.values():
        theirs = THEIRS.FindMessageTypeByName(message.full_name)
        for field in message.fields:
            assert outline(field) == outline(theirs.fields_by_name[field.name]), field.full_name
    for name in "GenerateRequest", "SamplingParams", "TokenizedInput":  # None is overlooked.
        theirs = pb.DESCRIPTOR.message_types_by_name[name]
        assert set(ours.message_types_by_name[name].fields_by_name) == set(theirs.fields_by_name)


def test_the_model_is_described_with_its_checkpoints_defaults(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "named")
    defaults = {"temperature": 0.5, "top_k": 1, "top_p": 0.75}
    settings = defaults | {"do_sample": True, "eos_token_id": [7]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with engine_at("--checkpoint", folder) as engine:
        assert engine.HealthCheck(pb.HealthCheckRequest()).healthy
        info = engine.GetModelInfo(pb.GetModelInfoRequest())
    assert (info.served_model_name, info.vocab_size, info.eos_token_ids) == ("named", 258, [7])
    assert json.loads(info.default_sampling_params_json).items() >= defaults.items()


def test_a_server_with_no_language_model_says_so():
    with engine_at() as engine:
        assert not engine.HealthCheck(pb.HealthCheckRequest()).healthy
        with refused("NOT_FOUND", "no language model"):
            complete(engine)


def test_a_reply_is_the_native_one_and_leaves_no_session(engine):
    settings = {"temperature": 0.9, "top_k": 50, "top_p": 0.9, "min_p": 0.01, "seed": 5}
    settings |= {"presence_penalty": 0.5, "frequency_penalty": 1.5, "repetition_penalty": 1.3}
    settings |= {"logit_bias": {9: 2.0}, "max_tokens": 40}
    reply = complete(engine, logprobs=0, **settings)
    with rondo.Client(engine.address) as client:
        assert client.sessions() == []
        with client.open() as session, session.generate(PROMPT, **settings) as native:
            assert reply.output_ids == reply.output_logprobs.token_ids == list(native)
            assert reply.output_logprobs.token_logprobs == native.log_probabilities
    assert (reply.prompt_tokens, reply.completion_tokens, reply.finish_reason) == (5, 40, "length")


def test_the_chunks_of_each_reply_add_up_to_it(engine):
    settings = {"n": 3, "seed": -1, "logprobs": 2, "max_tokens": 300}  # Past max_unsent_tokens.
    responses = list(engine.Generate(request(stream=True, **settings)))
    replies = {r.complete.index: r.complete for r in responses if r.HasField("complete")}
    whole = {r.complete.index: r.complete for r in engine.Generate(request(**settings))}
    assert replies == whole
    assert len({tuple(reply.output_ids) for reply in replies.values()}) == 3
    assert replies[0] == complete(engine, **settings | {"n": 1})
    for index, reply in replies.items():
        ids, logprobs = [], pb.OutputLogProbs()
        for chunk in (r.chunk for r in responses if r.HasField("chunk") and r.chunk.index == index):
            ids += chunk.token_ids
            logprobs.MergeFrom(chunk.output_logprobs)
            assert (chunk.prompt_tokens, chunk.completion_tokens) == (5, len(ids))
        assert (ids, logprobs) == (reply.output_ids, reply.output_logprobs)
        assert [len(top.values) for top in logprobs.top_logprobs] == [2] * 300


def test_each_chunk_has_one_token_even_if_the_reader_is_behind(engine):
    stream = engine.Generate(request(stream=True, max_tokens=2000, prompt_logprobs=0))
    complete(engine, max_tokens=2000)  # Meanwhile the stream's tokens pile up in the server.
    *chunks, _ = (response.chunk for response in stream)
    assert [len(chunk.token_ids) for chunk in chunks] == [1] * 2000
    assert [chunk.HasField("input_logprobs") for chunk in chunks] == [True] + [False] * 1999


def test_without_a_seed_or_a_temperature_replies_differ(engine):
    assert len({tuple(r.complete.output_ids) for r in engine.Generate(request(n=3))}) == 3


def test_a_prompt_has_the_log_probabilities_that_its_tokens_were_drawn_with(engine):
    drawn = complete(engine, temperature=0, logprobs=1)
    prompt = [*PROMPT, *drawn.output_ids]
    scored = complete(engine, prompt=prompt, prompt_logprobs=1).input_logprobs
    assert (scored.token_ids, scored.token_logprobs[0].HasField("value")) == (prompt, False)
    values = [each.value for each in scored.token_logprobs[5:]]
    assert values == pytest.approx(drawn.output_logprobs.token_logprobs, abs=0.05)
    assert [len(top.token_ids) for top in scored.top_logprobs] == [0] + [1] * 16


def test_a_stop_is_named(engine):
    ab = {"regex": "(ab){6}", "stop_token_ids": [257]}
    b = TOKENIZER.token_to_id("b")
    by_id = complete(engine, stop_token_ids=[b], logit_bias={b: 100}, min_tokens=3)
    assert (by_id.finish_reason, by_id.matched_token_id, len(by_id.output_ids)) == ("stop", b, 4)
    by_text = complete(engine, stop=["zz", "ba"], **ab)
    assert (by_text.matched_stop_str, TOKENIZER.decode(by_text.output_ids)) == ("ba", "aba")


TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "{}"}}


@pytest.mark.parametrize(
    ("constraint", "start"),
    [
        ({"json_schema": '{"const": "yes"}'}, '"yes"'),
        ({"regex": "yes"}, "yes"),
        ({"grammar": 'root ::= "yes"'}, "yes"),
        ({"choice": {"choices": ["yes", "yesterday"]}}, "yes"),
        ({"structural_tag": json.dumps(TAG)}, "{}"),
        ({"json_object": True}, "{"),
    ],
)
def test_each_kind_of_constraint_holds(engine, constraint, start):
    reply = complete(engine, stop_token_ids=[257], **constraint)
    assert TOKENIZER.decode(reply.output_ids).startswith(start)


def test_cached_tokens_are_reported(engine):
    prompt = [id % 250 for id in range(7, 207)]
    first, second = (complete(engine, prompt=prompt, seed=1) for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 192)
    assert first.output_ids == second.output_ids


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (pb.GenerateRequest(text="hello"), "text is not supported"),
        (pb.GenerateRequest(mm_inputs={}), "mm_inputs is not"),
        (pb.GenerateRequest(media_refs={}), "media_refs is not"),
        (pb.GenerateRequest(kv_transfer_params_json="{}"), "kv_transfer_params_json is not"),
        (pb.GenerateRequest(data_parallel_rank=0), "data_parallel_rank is not"),
        (pb.GenerateRequest.FromString(b"\x22\x03\x98\x06\x01"), "field 99 of SamplingParams"),
        (request(truncate_prompt_tokens=3), "truncate_prompt_tokens is not"),
        (request(logprobs=-1), "logprobs"),
        (request(logprobs=21), "20"),
        (request(n=129), "n is 129, more than 128"),
        (request(max_tokens=0), "max_tokens"),
        (request(max_tokens=LONGEST + 1, n=2), "max_generate_tokens"),
        (request(top_p=1.5), "top_p"),
        (request(prompt=[]), "prompt"),
        (request(prompt=[2**32 - 1]), "prompt"),
        (request(json_schema="{", stop_token_ids=[257]), "the grammar is refused"),
    ],
)
def test_what_cannot_be_honoured_is_refused(engine, given, cause):
    with refused("INVALID_ARGUMENT", cause):
        list(engine.Generate(given))


def test_a_full_context_ends_a_reply_or_refuses_a_prompt(tmp_path):
    with engine_at("--checkpoint", write_llama(tmp_path / "short", context=64)) as engine:
        assert engine.GetModelInfo(pb.GetModelInfoRequest()).max_context_length == 64
        reply = complete(engine, max_tokens=None)
        assert (reply.completion_tokens, reply.finish_reason) == (59, "length")
        with refused("OUT_OF_RANGE", "64"):
            complete(engine, prompt=[1] * 64)


def test_callers_need_an_identity_and_can_abort_only_their_own(tiny, tmp_path):
    tokens = {name: f"token-of-{name}-0123456789" for name in ("ann", "bob")}
    ann, bob = ({"metadata": [("authorization", f"Bearer {t}")]} for t in tokens.values())
    identities = [{"name": name, "tokens": [token]} for name, token in tokens.items()]
    file = write_identities(tmp_path, identities)
    with engine_at("--checkpoint", tiny, "--identities", file) as engine:
        assert engine.HealthCheck(pb.HealthCheckRequest()).healthy
        with refused("UNAUTHENTICATED", ""):
            complete(engine)
        endless = request(stream=True, n=2, max_tokens=LONGEST, ignore_eos=True)
        anns, bobs = engine.Generate(endless, **ann), engine.Generate(endless, **bob)
        next(anns), next(bobs)
        engine.Abort(pb.AbortRequest(request_ids=["unknown", "r"]), **bob)
        with refused("CANCELLED", ""):
            list(bobs)
        assert next(anns).HasField("chunk") and not anns.done()
        anns.cancel()
