from contextlib import closing, contextmanager
from types import SimpleNamespace

import grpc
import pytest
import vectors
from clock import TIMEOUT
from processes import reserved_address
from proxy import Fault, Proxy, TcpProxy
from servers import serve, serve_vectors, write_config
from vectors import assert_same_bits, tokens

from rondo import Client, RetryPolicy, Step, errors
from rondo._files import replacing


@pytest.mark.parametrize(
    "fault", [Fault.LOSE_REQUEST, Fault.LOSE_REPLY, Fault.LOSE_STATUS, Fault.OVERLOAD]
)
def test_every_call_takes_effect_once(connect, proxy, decoded, fault):
    client = connect(proxy.address)
    for method in (
        "ListModels",
        "Append",
        "ExportSession",
        "ImportSession",
        "ForkSession",
        "CloseSession",
    ):
        proxy.script(method, *[fault, fault, Fault.NONE] * 10)
    with client.open("kda") as session:
        assert_same_bits(session.append(tokens(0, 3), draft=True)["output"], decoded[:3])
        session.rewind(1)
        assert_same_bits(session.append(tokens(2, 4), split=[1])["output"], decoded[2:4])
        snapshot = session.export()
        with client.import_snapshot("kda", snapshot) as copy, session.fork() as child:
            assert copy.export() == child.export() == snapshot
    assert snapshot.position == 4
    assert (proxy.count("Append"), proxy.count("ImportSession")) == (15, 3)


@pytest.mark.parametrize("fault", [Fault.LOSE_REQUEST, Fault.LOSE_REPLY, Fault.EXPIRE])
def test_an_append_in_doubt_can_be_repeated(connect, proxy, decoded, fault):
    with connect(proxy.address, max_attempts=1).open("kda") as session:
        proxy.script("Append", Fault.NONE, Fault.NONE, fault)
        with pytest.raises(errors.TransportError) as failure:
            session.append(tokens(0, 5), split=[1])
        assert_same_bits(failure.value.progress.outputs["output"], decoded[:2])
        assert_same_bits(session.append(tokens(2, 5), split=[1])["output"], decoded[2:5])
        assert session.info().position == 5


@pytest.mark.parametrize("id", [None, "child"])
def test_a_fork_in_doubt_can_be_repeated(connect, proxy, id):
    client = connect(proxy.address, max_attempts=1)
    with client.open("kda") as session:
        before = len(client.sessions())
        for _ in range(2):  # The second time it is a new request, although nothing has moved.
            proxy.script("ForkSession", Fault.LOSE_REPLY)
            with pytest.raises(errors.TransportError):
                session.fork(id)
            with session.fork(id):
                assert len(client.sessions()) == before + 1


def test_a_lost_reply_is_replayed_for_every_step(connect, proxy, decoded):
    client = connect(proxy.address)
    with client.open("kda") as a, client.open("kda") as b:
        proxy.script("Append", Fault.LOSE_REPLY)
        results = client.append_all([Step(a, tokens(0, 1)), Step(b, tokens(0, 1))])
        assert [result.replayed for result in results] == [True, True]
        for result in results:
            assert_same_bits(result.outputs["output"], decoded[:1])
        assert proxy.calls[-1] == ("Append", a.id)


def test_other_tokens_never_get_the_reply_of_an_append_in_doubt(connect, proxy):
    with connect(proxy.address, max_attempts=1).open("kda") as session:
        proxy.script("Append", Fault.LOSE_REPLY)
        with pytest.raises(errors.TransportError):
            session.append(tokens(0, 1))
        with pytest.raises(errors.WrongPositionError):
            session.append(tokens(1, 2))


@pytest.mark.parametrize(
    ("first", "error"),
    [(Fault.LOSE_REPLY, errors.TransportError), (Fault.OVERLOAD, errors.OverloadedError)],
)
def test_an_append_stays_in_doubt_when_its_retries_meet_overload(connect, proxy, first, error):
    with connect(proxy.address, max_attempts=3).open("kda") as session:
        proxy.script("Append", first, Fault.OVERLOAD, Fault.OVERLOAD)
        with pytest.raises(error):
            session.append(tokens(0, 1))


def test_goes_on_past_a_reply_that_is_no_longer_saved(connect, tmp_path, decoded):
    server = serve_vectors(tmp_path, ["kda"], reply_cache_bytes=0)
    with server as address, closing(Proxy(address)) as proxy:
        proxy.script("Append", *[Fault.LOSE_REPLY, Fault.NONE] * 3)
        with connect(proxy.address).open("kda") as session:
            with pytest.raises(errors.ReplyLostError) as failure:
                session.append(tokens(0, 4), draft=True)
            assert (failure.value.progress.position, failure.value.progress.tokens) == (4, 4)
            session.rewind(2)
            assert_same_bits(session.append(tokens(2, 3))["output"], decoded[2:3])


def test_a_silent_connection_is_replaced(address, decoded):
    with closing(TcpProxy(address)) as proxy, Client(proxy.address) as client:
        session = client.open("kda")
        proxy.silence()
        assert_same_bits(session.append(tokens(0, 1))["output"], decoded[:1])


def test_waits_for_as_long_as_the_server_says_that_it_is_stopping(connect, proxy, clock):
    client = connect(proxy.address, longest_pause=0.01)
    proxy.on_request = lambda: clock.advance(TIMEOUT / 4)
    for method in ("ListModels", "Append"):
        proxy.script(method, *[Fault.SHUTTING_DOWN] * 11)
    session = client.open("kda")
    assert (proxy.count("ListModels"), proxy.count("Append")) == (12, 12)
    proxy.script("GetSession", *[Fault.OVERLOAD] * 11)
    with pytest.raises(errors.OverloadedError):
        session.info()
    assert proxy.count("GetSession") == 4
    session.close()


def test_a_snapshot_times_out_when_it_stalls(connect, proxy, clock, tmp_path):
    client = connect(proxy.address)
    with client.open("kda") as session:
        snapshot = session.export()
        proxy.script("ExportSession", Fault.STALL)
        proxy.script("ImportSession", Fault.HOLD_REPLY)
        for transfer in (
            lambda: session.export_to(tmp_path / "snapshot"),
            lambda: client.import_snapshot("kda", snapshot),
        ):
            stalled = pytest.raises(errors.TransportError, match="no progress")
            with clock.expiring_after(proxy.holding), stalled:
                transfer()
    assert not list(tmp_path.iterdir())


def test_an_export_may_take_longer_than_the_timeout(client, clock, tmp_path, monkeypatch):
    @contextmanager
    def slow_file(path):
        with replacing(path) as file:
            yield SimpleNamespace(write=lambda part: (clock.advance(TIMEOUT / 2), file.write(part)))

    monkeypatch.setattr("rondo._snapshots.replacing", slow_file)
    with client.open("kda") as session:
        session.export_to(tmp_path / "snapshot")
        assert clock.now > TIMEOUT
        assert (tmp_path / "snapshot").read_bytes() == session.export().data


def test_an_import_may_take_longer_than_the_timeout(connect, clock, tmp_path):
    model = vectors.model("simple-gla") | {"name": "big"}
    model["operator"] |= {"key_heads": 40, "value_heads": 40, "key_dim": 256, "value_dim": 256}
    with (
        serve("--config", write_config(tmp_path, [model])) as address,
        closing(Proxy(address)) as proxy,
    ):
        snapshot = connect(address).open().export()
        # Flow control keeps the client's latest progress within a few parts of the proxy.
        proxy.on_request = lambda: clock.advance(TIMEOUT / 8)
        connect(proxy.address).import_snapshot("big", snapshot, id="copy")
        assert clock.now > TIMEOUT
        assert connect(address).resume("big", "copy").export() == snapshot


def test_names_the_session_for_proxies(connect, proxy):
    with connect(proxy.address).open("kda", "a/é b~") as session:
        session.info()
        session.export()
    methods = ["Append", "GetSession", "ExportSession", "CloseSession"]
    assert proxy.calls == [("ListModels", None), *((m, "a%2F%C3%A9%20b~") for m in methods)]


def test_gives_up_on_a_server_that_is_not_there(connect):
    with reserved_address() as address:
        client = connect(address, first_contact=0.2)
        with pytest.raises(errors.TransportError) as failure:
            client.info()
        assert failure.value.code == grpc.StatusCode.UNAVAILABLE
        with pytest.raises(errors.TransportError):
            client.wait_until_ready(0.1)


@pytest.mark.parametrize(
    "field", ["timeout", "first_contact", "max_attempts", "first_pause", "longest_pause"]
)
def test_refuses_a_negative_policy(field):
    with pytest.raises(ValueError, match=f"{field}=-1"):
        RetryPolicy(**{field: -1})
