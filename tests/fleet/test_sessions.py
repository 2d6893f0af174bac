"""What a session keeps as it moves. Each call goes straight to the replica that the test picks."""

import pytest
from channels import plain_channel
from processes import wait_for
from replicas import MODEL, tokens
from servers import MOST_GENERATE_TOKENS, language_model, write_identities, write_random_checkpoint

from rondo import errors
from rondo.v1 import rondo_pb2 as pb


def append(replica, model, seed, **fields):
    """The result of exactly this request, resent while a handover makes it unavailable."""
    inputs = [
        pb.Tensor(name=name, dtype=pb.DATA_TYPE_FP32, shape=array.shape, data=array.tobytes())
        for name, array in tokens(model, seed).items()
    ]
    request = pb.AppendRequest(appends=[pb.SessionAppend(model="op", inputs=inputs, **fields)])
    with plain_channel(replica.address) as channel:
        call = channel.unary_unary("/rondo.v1.RondoService/Append")

        def final_results():
            results = pb.AppendResponse.FromString(call(request.SerializeToString())).results
            return [each for each in results if each.error.reason != pb.REASON_SESSION_UNAVAILABLE]

        return wait_for(final_results)[0]


def test_a_retry_gets_its_reply_from_whichever_replica(fleet):
    a, b = fleet.add(), fleet.add()
    model = fleet.client(a).info().model("op")
    first = append(a, model, 0, session="s", request_id="first", open=True)
    step = {"session": "s", "request_id": "second", "epoch": first.epoch, "position": 1}
    second = append(a, model, 1, **step)
    assert (second.position, second.replayed) == (2, False)

    second.replayed = first.replayed = True
    assert append(b, model, 1, **step) == second
    assert append(b, model, 2, **step).error.reason == pb.REASON_BAD_REQUEST  # Other values.
    b.stop()
    assert append(a, model, 0, session="s", request_id="first", open=True) == first
    assert append(a, model, 1, **step) == second
    assert append(a, model, 0, session="s", request_id="other", open=True).error.reason == (
        pb.REASON_SESSION_EXISTS
    )


def test_a_late_open_does_not_bring_a_closed_session_back(fleet):
    a, b = fleet.add(), fleet.add()
    client = fleet.client(a)
    model = client.info().model("op")
    opening = {"session": "s", "request_id": "first", "open": True}
    epoch = append(a, model, 0, **opening).epoch
    client.resume("op", "s").close()
    assert append(b, model, 0, **opening).error.reason == pb.REASON_SESSION_CLOSED

    fleet.ask_valkey("FLUSHALL")
    wait_for(lambda: fleet.ask_valkey("HGET", "rondo:era", "complete"))
    with pytest.raises(errors.SessionClosedError):
        fleet.client(b).resume("op", "s")
    assert append(b, model, 0, **opening).error.reason == pb.REASON_SESSION_CLOSED
    assert fleet.client(b).open("op", "s").epoch > epoch


def test_drafts_forks_and_keeping_work_across_replicas(fleet):
    fleet.configure([{"name": "op", "operator": MODEL["operator"] | {"drafts": True}}])
    a, b = fleet.client(fleet.add()), fleet.client(fleet.add())
    parent = a.open("op", "parent")
    draft = tokens(parent.model, 0, count=3)
    parent.append(draft, draft=True)
    parent.keep()

    moved = b.resume("op", "parent")
    assert (moved.epoch, moved.info().kept) == (parent.epoch, True)
    moved.rewind(2)
    b.open("op", "taken")
    parent = a.resume("op", "parent")
    with pytest.raises(errors.SessionExistsError):
        parent.fork("taken")
    b.resume("op", "parent")
    parent.fork("child")

    plain = a.open("op")
    plain.append({name: array[:1] for name, array in draft.items()})
    assert b.resume("op", "child").export().data == plain.export().data


def test_a_generation_goes_on_when_its_session_is_taken_away(fleet):
    checkpoint = write_random_checkpoint(fleet.folder / "checkpoint")
    fleet.configure(
        [language_model(checkpoint)],
        max_unsent_tokens=1,
        max_generate_tokens=MOST_GENERATE_TOKENS,
    )
    replica = fleet.add()
    a, b = fleet.client(replica), fleet.client(fleet.add())

    settings = {"max_tokens": MOST_GENERATE_TOKENS, "temperature": 1, "seed": 7}
    with a.open("lm", "moved").generate([1, 2], **settings) as generation:
        first = next(generation)
        taken = b.resume("lm", "moved").latest_generation().token_ids
        assert taken[0] == first
        for _ in taken:  # Reading the last one makes the first replica take the session back.
            next(generation)
        assert replica.claims("handover") == 1
    moved = generation.token_ids
    whole = a.open("lm").generate([1, 2], **settings | {"max_tokens": len(moved)})
    assert list(whole) == moved


def test_identities_and_quotas_hold_over_the_whole_fleet(fleet):
    identities = [
        {"name": "alice", "tokens": ["a" * 16], "max_sessions": 2},
        {"name": "bob", "tokens": ["b" * 16]},
    ]
    file = write_identities(fleet.folder, identities)
    fleet.start_proxy(replicas=2)
    a, b = (fleet.add(backend, identities=file) for backend in range(2))
    alice, bob = fleet.client(fleet, "a" * 16), fleet.client(fleet, "b" * 16)
    assert alice.info().identity == "alice"
    with pytest.raises(errors.UnauthenticatedError):
        fleet.client(fleet).info()

    for id, replica in (("one", a), ("two", b)):
        fleet.client(replica, "a" * 16).open("op", id)
    for replica in (a, b):
        fleet.client(replica, "a" * 16).resume("op", "one")
        with pytest.raises(errors.QuotaExceededError):
            fleet.client(replica, "a" * 16).open("op", "three")
        with pytest.raises(errors.UnknownSessionError):
            fleet.client(replica, "b" * 16).resume("op", "one")
    bob.open("op", "one")

    fleet.ask_valkey("FLUSHALL")
    with pytest.raises(errors.QuotaExceededError):
        alice.open("op", "three")
    alice.resume("op", "two").close()
    alice.open("op", "three")


def test_unclaimed_sessions_expire_and_their_records_are_cleaned_up(fleet):
    first = fleet.add()
    fleet.client(first).open("op", "drained")
    first.stop()
    second = fleet.add()
    fleet.client(second).open("op", "lost")
    second.kill()

    fleet.configure([MODEL], idle_timeout_seconds=0.1)
    last = fleet.add()
    client = fleet.client(last)
    wait_for(lambda: last.metric("rondo_expired_sessions_total") == 1)
    expected = {
        "drained": errors.SessionExpiredError,
        "lost": errors.SessionLostError,
        "unknown": errors.UnknownSessionError,
    }
    for id, error in expected.items():
        with pytest.raises(error):
            client.resume("op", id)

    wait_for(lambda: not fleet.ask_valkey("KEYS", "*:owned:*"))
    [key] = fleet.ask_valkey("KEYS", "*:session:*")
    assert int(*fleet.ask_valkey("TTL", key)) > 0
    wait_for(lambda: len(list((fleet.state / "folders").iterdir())) == 1)
    assert [file.parent.name for file in fleet.state.rglob("*.safetensors")] == ["lost"]
