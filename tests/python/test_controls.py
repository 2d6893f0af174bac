"""Sampling, penalties and stop strings, and generation without a session."""

import json
import shutil
import subprocess
from collections import Counter

import grpc
import numpy as np
import pytest
from channels import narrow_channel, plain_channel
from checkpoints import sentencepiece, write_scripted
from proxy import Fault
from servers import Server, program, serve
from worded import END, END_ID, VOCABULARY_SIZE, finished, id_of, text_of, write_worded

from rondo import Client, Grammar, errors
from rondo.v1 import rondo_pb2 as pb

PROMPT = [3, 1, 4, 1, 5]
RANDOM = {"temperature": 1, "seed": 7, "ignore_eos": True}
EVERYTHING = RANDOM | {
    "min_p": 0.01,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.3,
    "logit_bias": {id: id % 3 for id in range(40)},
    "stop": ["never drawn"],
    "min_tokens": 5,
    "top_tokens": 3,
    "grammar": Grammar(regex="[a-z ]{900}"),
}


@pytest.fixture(scope="module")
def worded(tmp_path_factory):
    return write_worded(tmp_path_factory.mktemp("worded") / "lm")


@pytest.fixture(scope="module")
def address(worded):
    with serve("--checkpoint", worded) as address:
        yield address


def raw_generate(address, request):
    with plain_channel(address) as channel:
        method = channel.unary_stream("/rondo.v1.RondoService/Generate")
        whole = pb.GenerateResponse()
        for response in method(request.SerializeToString()):
            whole.MergeFromString(response)
        return whole


def logits_along(client, ids):
    """The logits that each of `ids` was drawn from."""
    with client.open() as session:
        pieces = [PROMPT, *([id] for id in ids[:-1])]
        return [session.append_tokens(piece, readout="logits")["logits"][0] for piece in pieces]


def test_a_bare_prompt_is_enough_and_leaves_no_session(address, client):
    response = raw_generate(address, pb.GenerateRequest(prompt=PROMPT, logit_bias={END_ID: 100}))
    assert (response.token_ids, response.finish_reason) == ([END_ID], pb.FINISH_REASON_STOP)
    with client.open() as session:
        expected = list(session.generate(PROMPT, max_tokens=30, **RANDOM))
    assert list(client.generate(PROMPT, max_tokens=30, **RANDOM)) == expected
    assert client.sessions() == []


def test_a_resent_prompt_reports_its_cached_tokens(client, request):
    # Both kinds of client use one server, so each needs a prompt of its own.
    prompt = np.random.default_rng(list(request.node.name.encode())).integers(256, size=300)
    first, again = (finished(client.generate(prompt, max_tokens=3, **RANDOM)) for _ in range(2))
    assert (first.cached_tokens, again.cached_tokens) == (0, 256)
    assert first.log_probabilities == again.log_probabilities
    with client.open() as session:
        assert finished(session.generate(prompt, max_tokens=3)).cached_tokens == 256


def test_without_a_seed_each_call_draws_anew(address, client):
    request = pb.GenerateRequest(prompt=PROMPT, max_tokens=20, ignore_eos=True)
    request.sampling.temperature = 2
    assert raw_generate(address, request).token_ids != raw_generate(address, request).token_ids
    unseeded = {"max_tokens": 20, "temperature": 2, "ignore_eos": True}
    with client.open() as a, client.open() as b:
        assert list(a.generate(PROMPT, **unseeded)) != list(b.generate(PROMPT, **unseeded))


@pytest.mark.parametrize(
    "controls",
    [
        {"presence_penalty": 2},
        {"frequency_penalty": 0.7, "presence_penalty": -1},
        {"repetition_penalty": 1.5},
        {"logit_bias": {9: 3.5, 10: 3.0}, "frequency_penalty": 0.5},
    ],
)
def test_penalties_and_biases_change_the_logits_as_documented(address, controls):
    with Client(address) as client:
        ids = list(client.generate(PROMPT, max_tokens=100, ignore_eos=True, **controls))
        assert ids != list(client.generate(PROMPT, max_tokens=100, ignore_eos=True))
        for step, original in enumerate(logits_along(client, ids)):
            logits, counts = original.copy(), Counter(ids[:step])
            for id, bias in controls.get("logit_bias", {}).items():
                logits[id] += bias
            for id in {*PROMPT, *counts}:
                logits[id] *= controls.get("repetition_penalty", 1) ** -np.sign(logits[id])
            for id, count in counts.items():
                logits[id] -= controls.get("presence_penalty", 0)
                logits[id] -= controls.get("frequency_penalty", 0) * count
            assert logits[ids[step]] == pytest.approx(logits.max(), abs=1e-4), step


def test_the_repetition_penalty_covers_all_of_a_long_prompt(client):
    prompt = [*range(200), *[1] * 1000]
    with client.open() as session:
        ids = list(session.generate(prompt, max_tokens=10, repetition_penalty=100, ignore_eos=True))
    assert min(ids) >= 200


def test_min_p_keeps_only_likely_tokens(client):
    def least_ratio(min_p):
        generation = client.generate(PROMPT, max_tokens=100, top_tokens=1, min_p=min_p, **RANDOM)
        best = [max(top.values()) for top in finished(generation).top_tokens]
        return np.exp(np.subtract(generation.log_probabilities, best)).min()

    assert least_ratio(0) < 0.499 < least_ratio(0.5) < 1


def test_top_tokens_ignore_the_sampling_controls(client):
    generation = finished(client.generate(PROMPT, max_tokens=8, **EVERYTHING))
    ids = generation.token_ids
    for logits, top in zip(logits_along(client, ids), generation.top_tokens, strict=True):
        expected = logits - np.logaddexp.reduce(logits)
        assert list(top) == list(np.argsort(-logits, kind="stable")[:3])
        assert list(top.values()) == pytest.approx(expected[list(top)], abs=1e-4)


def test_a_prompts_log_probabilities_and_top_tokens(client):
    greedy = finished(client.generate(PROMPT, max_tokens=150, ignore_eos=True, top_tokens=2))
    text = PROMPT + greedy.token_ids
    finished(client.generate(text, max_tokens=1))  # The cache must not hide any of it.
    scored = client.generate(text, max_tokens=1, prompt_top_tokens=2)
    assert (scored.prompt_top_tokens[0], scored.cached_tokens) == ({}, 0)
    assert scored.prompt_log_probabilities[0] == pytest.approx(-np.log(VOCABULARY_SIZE))
    assert scored.prompt_log_probabilities[5:] == pytest.approx(greedy.log_probabilities, abs=0.1)
    for top, expected in zip(scored.prompt_top_tokens[5:], greedy.top_tokens, strict=True):
        assert list(top.values()) == pytest.approx(list(expected.values()), abs=0.1)
    bare = client.generate(text, max_tokens=1, prompt_top_tokens=0)
    assert bare.prompt_log_probabilities == scored.prompt_log_probabilities
    assert bare.prompt_top_tokens == []


def test_min_tokens_holds_off_stop_tokens_and_strings(client):
    eager = {"max_tokens": 50, "min_tokens": 6}
    ids = list(client.generate(PROMPT, logit_bias={END_ID: 100}, **eager))
    assert ids.index(END_ID) == 6
    ids = list(client.generate(PROMPT, logit_bias={id_of("a"): 100}, stop="aa", **eager))
    assert text_of(ids) == "a" * 6


@pytest.mark.parametrize(
    ("stop", "tokens", "found"),
    [
        ("abc", 1, "abc"),
        ("b", 1, "b"),
        (["zz", "cab"], 2, "cab"),
        (["abcabca", "bcab", "cab"], 2, "bcab"),
        ("abc" * 9 + "a", 10, "abc" * 9 + "a"),
        ("acb", 30, None),
    ],
)
def test_the_state_ends_at_the_token_that_completes_a_stop_string(client, stop, tokens, found):
    """The text repeats, so the server guesses tokens past the stop."""
    word = id_of("abc")
    with client.open() as session, client.open() as twin:
        prompt = [word] * 20
        generation = session.generate(prompt, max_tokens=30, logit_bias={word: 100}, stop=stop)
        assert list(generation) == [word] * tokens
        assert (generation.finish, generation.stop_string) == ("stop" if found else "length", found)
        assert session.latest_generation().stop_string == found
        list(twin.generate(prompt, max_tokens=tokens, logit_bias={word: 100}))
        assert session.export() == twin.export()


def test_stop_strings_and_grammars_read_sentencepiece(connect, tmp_path):
    tokenizer = sentencepiece()
    script = tokenizer.encode("ab é\ncd").ids[1:]
    folder = write_scripted(tmp_path, tokenizer.get_vocab_size(), script, eos_token_id=0)
    tokenizer.save(str(folder / "tokenizer.json"))
    with serve("--checkpoint", folder) as address:
        client = connect(address)
        assert list(client.generate(script[:1], stop="b é\n")) == script[1:6]
        *ids, _ = client.generate(script[:1], grammar=Grammar(choice=["x ü"]))
        assert tokenizer.decode(ids) == "x ü"


@pytest.mark.parametrize("fault", [Fault.CUT, Fault.LOSE_REPLY])
def test_a_broken_stream_gives_the_same_tokens(connect, client, proxy, fault):
    def results(generation):
        return list(generation), generation.log_probabilities, generation.top_tokens

    def through_faults(target, faults, **controls):
        """One response holds at most 256 tokens, so a cut always comes before the end."""
        calls = proxy.count("Generate")
        proxy.script("Generate", *faults)
        received = results(target.generate(PROMPT, max_tokens=300, **controls))
        assert proxy.count("Generate") > calls + 1
        return received

    expected = results(client.generate(PROMPT, max_tokens=300, **EVERYTHING))
    lossy = connect(proxy.address)
    with lossy.open() as session:
        for target in (session, lossy):
            assert through_faults(target, [fault] * 2, **EVERYTHING) == expected
    # Without a seed, the client must repeat the one that it chose, or it would see other tokens.
    ids, *_ = through_faults(lossy, [fault], temperature=2, ignore_eos=True)
    assert len(ids) == 300


def test_a_raw_retry_keeps_its_random_seed_and_its_controls_across_a_restart(worded, tmp_path):
    request = pb.GenerateRequest(model="lm", session="s", open=True, request_id="r", prompt=PROMPT)
    request.max_tokens, request.top_tokens, request.grammar.regex = 30_000, 20, "[a-z]+"
    request.min_tokens = 30_000
    request.sampling.MergeFrom(pb.Sampling(temperature=2, frequency_penalty=0.001))
    request.logit_bias.update({id: 0.5 for id in range(50)})

    def draw(server, count):
        """Hangs up after so many tokens."""
        ids = []
        with narrow_channel(server.address) as channel:
            method = channel.unary_stream("/rondo.v1.RondoService/Generate")
            for response in method(request.SerializeToString()):
                ids += pb.GenerateResponse.FromString(response).token_ids
                if len(ids) >= count:
                    return ids[:count]

    def serving(state):
        return Server("--checkpoint", worded, "--name", "lm", "--state-dir", tmp_path / state)

    with serving("state") as server, Client(server.address) as client:
        first = draw(server, 5)
        server.stop(clean=True)
        shutil.copytree(tmp_path / "state", tmp_path / "copy")
        server.start()
        saved = client.resume("lm", "s").latest_generation()
        assert saved.token_ids[:5] == first
        assert [len(top) for top in saved.top_tokens] == [20] * len(saved.token_ids)
        resumed = draw(server, len(saved.token_ids) + 100)
        assert resumed[:-100] == saved.token_ids
        assert text_of(resumed).isalpha()
    with serving("copy") as server:
        assert draw(server, len(resumed)) == resumed
        request.prompt[0] += 1
        with pytest.raises(grpc.RpcError, match="already used for a generation"):
            draw(server, 1)


def test_defaults_come_from_the_checkpoint(connect, tmp_path):
    stated = {"temperature": 1.5, "top_k": 9, "repetition_penalty": 1.25}
    folder = write_worded(tmp_path / "lm", do_sample=True, top_p=7, **stated)
    with serve("--checkpoint", folder) as address:
        client = connect(address)

        def draw(**controls):
            return list(client.generate(PROMPT, max_tokens=30, seed=7, ignore_eos=True, **controls))

        def raw(**fields):
            request = pb.GenerateRequest(prompt=PROMPT, max_tokens=30, ignore_eos=True, **fields)
            return raw_generate(address, request).token_ids

        assert client.info().model().default_sampling.items() >= (stated | {"top_p": 1}).items()
        assert draw() == raw(sampling=pb.Sampling(seed=7, **stated)) != draw(top_k=0)
        assert draw(top_k=2) == raw(sampling=pb.Sampling(seed=7, **stated | {"top_k": 2}))
        assert raw() != raw()
        # A stub whose temperature is not optional sends 0 as an empty message.
        assert (
            raw(sampling=pb.Sampling())
            == draw(temperature=0)
            == draw(top_k=1, repetition_penalty=1)
        )


@pytest.mark.parametrize("tokenizer", [None, "{", json.dumps({"decoder": {"type": "WordPiece"}})])
def test_text_controls_need_a_tokenizer(tmp_path, tokenizer):
    folder = write_scripted(tmp_path, 16, range(16), eos_token_id=3)
    if tokenizer:
        (folder / "tokenizer.json").write_text(tokenizer)
    with serve("--checkpoint", folder) as address, Client(address) as client:
        assert not client.info().model().has_tokenizer
        assert list(client.generate([1])) == [2, 3]
        with pytest.raises(errors.BadRequestError, match=r"no stop_strings: its tokenizer\.json"):
            client.generate([1], stop="a")
        with pytest.raises(errors.BadRequestError, match=r"no grammar: its tokenizer\.json"):
            client.generate([1], grammar=Grammar(regex="a"))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sampling": {"min_p": 1.5}}, "min_p must be from 0 to 1"),
        ({"sampling": {"presence_penalty": float("nan")}}, "presence_penalty"),
        ({"sampling": {"repetition_penalty": 0}}, "repetition_penalty"),
        ({"logit_bias": {VOCABULARY_SIZE: 1}}, "outside the vocabulary"),
        ({"logit_bias": {1: float("-inf")}}, "logit_bias of token 1"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "more than 1024"),
        ({"stop_strings": [""]}, "empty"),
        ({"stop_strings": ["a"] * 65}, "more than 64"),
        ({"stop_strings": ["a" * 257]}, "more than 256"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"top_tokens": 21}, "top_tokens"),
        ({"grammar": {"after": "a"}}, "grammar needs"),
        ({"grammar": {"choice": {}}}, "no options"),
        ({"position": 1}, "session is empty"),
        ({"prompt": []}, "needs a prompt"),
        (
            {"model": "lm", "session": "s", "request_id": "r", "max_tokens": 1, "open": True}
            | {"prompt_top_tokens": 0},
            "without a session",
        ),
    ],
)
def test_the_server_names_what_is_wrong(address, fields, cause):
    with pytest.raises(grpc.RpcError, match=cause) as refusal:
        raw_generate(address, pb.GenerateRequest(**{"prompt": PROMPT} | fields))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_a_refused_control_leaves_none_of_a_long_prompt(client):
    with client.open() as session:
        for controls in ({"grammar": Grammar(regex="(")}, {"stop": [""]}, {"min_p": 2}):
            with pytest.raises(errors.BadRequestError):
                session.generate([1] * 2000, max_tokens=1, **controls)
        with pytest.raises(TypeError, match="temprature"):
            session.generate([1], max_tokens=1, temprature=1)
        assert session.info().position == 0


def test_the_command_has_the_controls(address, tmp_path):
    def rondo(*flags):
        command = [program("rondo"), "generate", "--server", address, "--token-ids", "3,1,4,1,5"]
        return subprocess.run([*command, *flags], capture_output=True, text=True)

    def text(*flags):
        return text_of(map(int, rondo(*flags).stdout.split(","))).removesuffix(END)

    done = rondo(
        *(
            "--temperature=1",
            "--seed=7",
            "--min-p=0.01",
            "--presence-penalty=0.5",
            "--top-tokens=3",
        ),
        *("--frequency-penalty=0.1", "--repetition-penalty=1.3", "--regex=[a-z ]{900}"),
        "--logit-bias=" + ",".join(f"{id}:{bias}" for id, bias in EVERYTHING["logit_bias"].items()),
        "--prompt-top-tokens=0",
    )
    with Client(address) as client:
        expected = finished(client.generate(PROMPT, max_tokens=64, **EVERYTHING))
    ids, *lines = (line.split() for line in done.stdout.splitlines())
    assert ids == [",".join(map(str, expected.token_ids))]
    assert [line[0] for line in lines] == ["prompt"] * 5 + ["drawn"] * 64
    assert [int(pair.split(":")[0]) for pair in lines[-1][2:]] == list(expected.top_tokens[-1])

    (tmp_path / "schema").write_text('{"const": [1, "é"]}', encoding="utf-8-sig")
    assert json.loads(text("--json-schema", tmp_path / "schema")) == [1, "é"]
    choices = ("--choice", "[x, y]", "--choice", "z")
    assert text(*choices, f"--logit-bias={id_of('[')}:100") == "[x, y]"
    assert text(*choices, f"--logit-bias={id_of('z')}:100") == "z"
    assert text("--regex=x{9}", "--stop=z", "--stop=xx", "--min-tokens=3") == "xxx"
    assert "stopped at 'xx'" in rondo("--session=c", "--regex=x{9}", "--stop=xx").stderr
    assert "one kind" in rondo("--regex=x", "--json-object").stderr
    assert "cannot be read" in rondo("--ebnf", tmp_path).stderr
