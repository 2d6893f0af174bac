import grpc
import numpy as np
import pytest
from proxy import Fault
from servers import serve_vectors
from vectors import assert_same_bits, poisoned, tokens

from rondo import Step, errors


def decode(client, sessions, count):
    """Each session's outputs for `count` tokens, with eight messages in flight."""
    replies = []
    with client.pipeline() as pipeline:
        for t in range(count):
            pipeline.send([Step(session, tokens(t, t + 1)) for session in sessions])
            if pipeline.pending == 8:
                replies.append(pipeline.receive())
        while pipeline.pending:
            replies.append(pipeline.receive())
    by_session = zip(*replies, strict=True)
    return [np.concatenate([r.outputs["output"] for r in results]) for results in by_session]


def test_steps_can_be_sent_before_earlier_results_arrive(client, decoded):
    with client.open("kda") as a, client.open("kda") as b:
        for output in decode(client, [a, b], 83):
            assert_same_bits(output, decoded)
        assert a.position == b.position == 83


@pytest.mark.parametrize("fault", [Fault.LOSE_REQUEST, Fault.LOSE_REPLY, Fault.OVERLOAD])
def test_replaces_a_broken_stream(connect, proxy, decoded, fault):
    client = connect(proxy.address)
    proxy.script("AppendStream", *[Fault.NONE, Fault.NONE, fault] * 2)
    with client.open("kda") as session:
        assert_same_bits(decode(client, [session], 40)[0], decoded[:40])
        assert session.info().position == 40
    assert proxy.calls.count(("AppendStream", session.id)) == 3


def test_gets_through_a_full_queue(connect, tmp_path, decoded):
    with serve_vectors(tmp_path, ["kda"], max_queued_appends_per_session=2) as address:
        client = connect(address)
        with client.open("kda") as session:
            results = client.append_all([Step(session, tokens(t, t + 1)) for t in range(6)])
            assert_same_bits(np.concatenate([r.outputs["output"] for r in results]), decoded[:6])
        with client.open("kda") as session:
            assert_same_bits(decode(client, [session], 40)[0], decoded[:40])


def test_a_failure_also_fails_only_the_steps_already_in_flight(client, decoded):
    with client.open("kda") as session, client.pipeline() as pipeline:
        for inputs in (tokens(0, 1), poisoned(tokens(1, 2), 0), tokens(2, 3)):
            pipeline.send([Step(session, inputs)])
        assert [bool(pipeline.receive()[0].error) for _ in range(2)] == [False, True]
        pipeline.send([Step(session, tokens(1, 2))])
        assert pipeline.receive()[0].error
        assert_same_bits(pipeline.receive()[0].outputs["output"], decoded[1:2])


def test_waits_for_the_epoch_of_a_rewind(client, decoded):
    with client.open("kda") as session, client.pipeline() as pipeline:
        for t in range(4):
            pipeline.send([Step(session, tokens(t, t + 4), draft=True, rewind=3 if t else 0)])
        for t in range(4):
            assert_same_bits(pipeline.receive()[0].outputs["output"], decoded[t : t + 4])


def test_a_late_answer_leaves_its_step_in_doubt(connect, proxy, clock, decoded):
    client = connect(proxy.address)
    proxy.script("AppendStream", Fault.HOLD_REPLY)
    with client.open("kda") as session, client.pipeline() as pipeline:
        with clock.expiring_after(proxy.holding):
            pipeline.send([Step(session, tokens(0, 1))])
            assert pipeline.receive()[0].error.code == grpc.StatusCode.DEADLINE_EXCEEDED
        pipeline.send([Step(session, tokens(0, 1))])
        assert_same_bits(pipeline.receive()[0].outputs["output"], decoded[:1])


def test_holds_its_sessions_until_it_closes(client, decoded):
    with client.open("kda") as session:
        with client.pipeline() as pipeline:
            with pytest.raises(RuntimeError, match="nothing to receive"):
                pipeline.receive()
            pipeline.send([Step(session, tokens(0, 1))])
            with pytest.raises(RuntimeError, match="in flight"):
                session.append(tokens(1, 2))
        assert isinstance(pipeline.receive()[0].error, errors.TransportError)
        assert_same_bits(session.append(tokens(0, 2), split=[1])["output"], decoded[:2])
