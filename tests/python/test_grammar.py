import json
import re
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from processes import wait_for
from servers import Server, serve, write_config, write_identities
from worded import END, END_ID, REASONING_END, SPECIAL, finished, id_of, text_of, write_worded

from rondo import Client, Credentials, Grammar, RetryPolicy, errors

PROMPT = [3, 1, 4, 1, 5]
# Any optional property may follow any other, so the work grows with the square of their number.
ENDLESS = Grammar(json_schema={"properties": {f"p{i}": {} for i in range(15_000)}})
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "not": {"type": "integer", "minimum": -5, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["é", 'a"b', None]}, "maxItems": 3},
    },
    "required": ["name", "not", "tags"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worded")
    checkpoint = str(write_worded(folder / "lm"))
    models = [
        {"name": name, "language_model": {"checkpoint": checkpoint, "speculation": speculation}}
        for name, speculation in (("lm", True), ("plain", False))
    ]
    with Server("--config", write_config(folder, models)) as server:
        yield server


@pytest.fixture(scope="module")
def address(server):
    return server.address


@pytest.fixture(scope="module")
def client(address):
    with Client(address) as client:
        yield client


def draw(client, grammar, seed=0, **controls):
    """The text of a generation that the grammar has ended."""
    settings = {"max_tokens": 2000, "temperature": 2, "seed": seed} | controls
    *ids, last = client.generate(PROMPT, model="lm", grammar=grammar, **settings)
    assert last == END_ID
    return text_of(ids)


def test_a_hundred_replies_fit_their_schema(client):
    with ThreadPoolExecutor(16) as threads:
        texts = list(
            threads.map(lambda s: draw(client, Grammar(json_schema=SCHEMA), s), range(100))
        )
    assert len(set(texts)) == 100
    assert "\N{REPLACEMENT CHARACTER}" not in "".join(texts)
    for reply in map(json.loads, texts):
        assert reply.keys() == SCHEMA["properties"].keys()
        assert len(reply["name"]) <= 8
        assert reply["not"] in range(-5, 121)
        assert len(reply["tags"]) <= 3
        assert set(reply["tags"]) <= {"é", 'a"b', None}


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        (Grammar(regex=r"\d{3}-(ab|é)+x"), r"\d{3}-(ab|é)+x"),
        (Grammar(ebnf='root ::= "(" root ")" | "1"'), r"1|\(1\)|\(\(+1\)+\)"),
        (Grammar(choice=["yes", 'a "b"\\\n', "né", ""]), 'yes|a "b"\\\\\n|né|'),
    ],
)
def test_each_kind_of_grammar_is_followed(client, grammar, pattern):
    texts = {draw(client, grammar, seed) for seed in range(30)}
    assert len(texts) >= 3
    assert [text for text in texts if not re.fullmatch(pattern, text)] == []


@pytest.mark.parametrize(
    "grammar", [Grammar(json_object=True), Grammar(json_schema={"type": "object"})]
)
def test_any_json_object(client, grammar):
    closers = {id_of(text): 6 for text in ('"', '":', '"}', "]")} | {id_of("}"): 4}
    replies = [json.loads(draw(client, grammar, seed, logit_bias=closers)) for seed in range(10)]
    assert all(isinstance(reply, dict) for reply in replies)
    assert any(replies)


def test_a_structural_tag_may_use_special_tokens_and_a_regex_may_not(client):
    call = {"type": "json_schema", "json_schema": {"type": "boolean"}}
    tag = {"type": "tag", "begin": SPECIAL, "content": call, "end": ";"}
    grammar = Grammar(structural_tag={"type": "structural_tag", "format": tag})
    eager = {"logit_bias": {id_of(SPECIAL): 100}, "max_tokens": 30, "model": "lm"}
    first, *rest = client.generate(PROMPT, grammar=grammar, **eager)
    assert first == id_of(SPECIAL)
    assert text_of(rest) in (f"true;{END}", f"false;{END}")
    assert id_of(SPECIAL) not in client.generate(PROMPT, grammar=Grammar(regex=".+"), **eager)


def test_a_grammar_can_wait_for_the_end_of_the_reasoning(client):
    grammar = Grammar(choice=["yes", "no"], after=REASONING_END)
    biases = {END_ID: 100, id_of(REASONING_END): 4}
    parts = [draw(client, grammar, s, logit_bias=biases).split(REASONING_END) for s in range(10)]
    assert {answer for _, answer in parts} <= {"yes", "no"}
    assert max(len(thought) for thought, _ in parts) > 10


def test_min_tokens_and_ignore_eos_yield_to_the_end_of_a_grammar(client):
    eager = {"logit_bias": {END_ID: 100}, "min_tokens": 5, "ignore_eos": True}
    assert draw(client, Grammar(regex="x+"), **eager) == "xxxxx"
    assert draw(client, Grammar(regex="xx"), **eager) == "xx"


@pytest.mark.parametrize(
    "controls",
    [
        {"grammar": Grammar(regex="(xyz,|xyw,){60}")},
        {"grammar": Grammar(regex="(xyz,){1,90}"), "logit_bias": {END_ID: 100}, "min_tokens": 99},
        {"grammar": Grammar(regex="x{9}(xy){30}", after="x" * 30), "logit_bias": {id_of("x"): 20}},
        {"logit_bias": {id_of("x"): 25, END_ID: 100}, "min_tokens": 51, "top_tokens": 2},
        {"logit_bias": {id_of("x"): 25}, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
    ],
)
def test_speculation_changes_no_token(server, client, controls):
    """Each text repeats itself, so that guesses are made, and then stops doing so."""
    assert [model.speculation for model in client.info().models] == [True, False]
    settings = {"max_tokens": 300, "temperature": 1, "seed": 3} | controls
    guesses = 'rondo_speculative_tokens_total{model="lm"}'
    guesses_before = server.process.metric(guesses)
    guessed, plain = (
        finished(client.generate(PROMPT, model=m, **settings)) for m in ("lm", "plain")
    )
    wait_for(lambda: server.process.metric(guesses) > guesses_before)
    assert len(plain.token_ids) > 50
    assert guessed.token_ids == plain.token_ids
    assert guessed.log_probabilities == plain.log_probabilities
    assert guessed.top_tokens == plain.top_tokens


@pytest.mark.parametrize(
    ("grammar", "error", "cause"),
    [
        (Grammar(json_schema="{"), errors.BadRequestError, "not JSON at byte 1"),
        (Grammar(json_schema='{"not": {}} x'), errors.BadRequestError, "not JSON at byte 12"),
        (Grammar(ebnf="root ::= Token(9999)"), errors.BadRequestError, "vocabulary"),
        (Grammar(json_schema={"type": "strng"}), errors.BadRequestError, "strng"),
        (Grammar(json_schema={"items": {"uniqueItems": True}}), errors.BadRequestError, "unique"),
        (Grammar(json_schema={"$ref": "other.json"}), errors.BadRequestError, "enforced whole"),
        (Grammar(regex="(é"), errors.BadRequestError, "parenthesis"),
        (Grammar(ebnf="root ::= missing"), errors.BadRequestError, "missing"),
        (Grammar(structural_tag={"type": "tag"}), errors.BadRequestError, "structural"),
        (Grammar(regex=".?" * 20_000), errors.TooLargeError, "to compile"),
        (Grammar(regex="a" * 300_000), errors.TooLargeError, "262144"),
        (Grammar(ebnf="root ::= " + "(" * 100_000), errors.BadRequestError, "grammar is refused"),
        (Grammar(ebnf='root ::= "a" root2\nroot2 ::= root2'), errors.BadRequestError, "grammar"),
    ],
)
def test_a_bad_grammar_is_refused_each_time(client, grammar, error, cause):
    for _ in range(2):
        with pytest.raises(error, match=cause) as refusal:
            list(client.generate(PROMPT, model="lm", grammar=grammar))
        assert not re.search(r"Check failed|\.(cc|h):", str(refusal.value))
    assert draw(client, Grammar(regex=f"ok{len(cause)}")) == f"ok{len(cause)}"


def test_an_endless_compilation_is_stopped_and_holds_up_nobody(address, client):
    with ThreadPoolExecutor(1) as thread:
        endless = thread.submit(draw, client, ENDLESS)
        hasty = Client(address, RetryPolicy(timeout=1, max_attempts=1))
        with hasty, client.open("lm") as session:
            with pytest.raises(errors.TransportError, match="DEADLINE_EXCEEDED"):
                hasty.resume("lm", session.id).generate(PROMPT, max_tokens=5, grammar=ENDLESS)
            assert session.info().position == 0
        assert draw(client, Grammar(regex="meanwhile")) == "meanwhile"
        assert not endless.done()
        with pytest.raises(errors.TooLargeError, match="to compile"):
            endless.result()


def test_one_identity_cannot_occupy_every_grammar_helper_process(tmp_path):
    tokens = {name: f"{name}-0123456789abcdef" for name in ("ann", "bob")}
    identities = [{"name": name, "tokens": [token]} for name, token in tokens.items()]
    file = write_identities(tmp_path, identities)
    flags = ["--checkpoint", write_worded(tmp_path / "lm"), "--identities", file]
    once = RetryPolicy(max_attempts=1)
    with ThreadPoolExecutor(3) as threads, serve(*flags) as address:
        ann, bob = (
            Client(address, once, credentials=Credentials(token=t)) for t in tokens.values()
        )
        schemas = [{**ENDLESS.json_schema, "title": title} for title in "abc"]
        endless = [threads.submit(draw, ann, Grammar(json_schema=schema)) for schema in schemas]
        assert not wait(endless, timeout=1).done
        assert draw(bob, Grammar(regex="meanwhile")) == "meanwhile"
        assert not wait(endless, timeout=0).done


def test_a_grammar_that_is_slow_to_match_ends_only_its_own_generation(client):
    ambiguous = Grammar(ebnf='root ::= any "!"\nany ::= any any any | any any | [a-z]')
    with client.open("lm") as session:
        generation = session.generate(
            PROMPT, max_tokens=30_000, grammar=ambiguous, logit_bias={id_of("!"): -100}
        )
        with pytest.raises(errors.TooLargeError, match="to match"):
            list(generation)
        assert session.info().position == len(PROMPT) + len(generation.token_ids)
        assert text_of(session.generate(max_tokens=9, grammar=Grammar(regex="x"))) == "x" + END
