"""Replicas that die or fall silent, a Valkey that does, and mistakes in setting a fleet up."""

import fcntl
import shutil

import grpc
import pytest
from channels import plain_channel
from processes import wait_for
from replicas import tokens

from rondo import errors
from rondo.v1 import rondo_pb2 as pb


def opened(client, id, steps=1):
    session = client.open("op", id)
    for step in range(steps):
        session.append(tokens(session.model, step))
    return session


def test_a_save_is_taken_over_only_from_a_replica_that_is_dead(fleet):
    a, b = fleet.add(), fleet.add()
    saved = opened(fleet.client(a), "saved")
    saved.save()
    snapshot = saved.export()
    saved.append(tokens(saved.model, 1))
    opened(fleet.client(a), "unsaved")

    a.pause()
    with pytest.raises(errors.SessionUnavailableError, match="silent"):
        fleet.client(b, max_attempts=1).resume("op", "saved")
    assert b.metric('rondo_fleet_errors_total{source="peer"}') == 1
    a.kill()

    client = fleet.client(b)
    adopted = client.resume("op", "saved")
    assert adopted.info().rolled_back and adopted.epoch > saved.epoch
    # A second move keeps its epoch, and it is still marked as rolled back.
    moved = fleet.client(fleet.add()).resume("op", "saved")
    assert moved.info().rolled_back and moved.epoch == adopted.epoch
    assert moved.export().data == snapshot.data

    for attempt in (client.resume, client.open):
        with pytest.raises(errors.SessionLostError):
            attempt("op", "unsaved")
    close = pb.CloseSessionRequest(model="op", session="unsaved").SerializeToString()
    with plain_channel(b.address) as channel:
        channel.unary_unary("/rondo.v1.RondoService/CloseSession")(close)
    assert client.open("op", "unsaved").position == 0


def test_without_valkey_sessions_go_on_and_a_drain_loses_nothing(fleet):
    a, b = fleet.add(), fleet.add()
    session = opened(fleet.client(a), "s")
    fleet.valkey.kill()
    session.append(tokens(session.model, 1))
    for attempt in (fleet.client(b, max_attempts=1).resume, fleet.client(b, max_attempts=1).open):
        with pytest.raises(errors.SessionUnavailableError, match="Valkey"):
            attempt("op", "s")
    wait_for(lambda: b.metric("rondo_fleet_directory_ready") == 0)

    a.stop()
    fleet.start_valkey()
    moved = fleet.client(b).resume("op", "s")
    assert (moved.epoch, moved.position) == (session.epoch, 2)


@pytest.mark.parametrize("comes_back", ["empty", "stale"])
def test_no_id_is_free_until_every_replica_has_told_a_new_valkey_what_it_owns(fleet, comes_back):
    a, b = fleet.add(), fleet.add()
    opened(fleet.client(b), "other")
    if comes_back == "stale":
        fleet.ask_valkey("SAVE")
    [old_era] = fleet.ask_valkey("HGET", "rondo:era", "id")
    session = opened(fleet.client(a), "s")
    a.pause()
    fleet.valkey.kill()
    fleet.start_valkey()
    b.await_log("no session can open until replica")

    impatient = fleet.client(b, max_attempts=1)
    for attempt in (impatient.resume, impatient.open):
        with pytest.raises(errors.SessionUnavailableError, match="not every replica"):
            attempt("op", "s")
    a.resume()
    moved = fleet.client(b).resume("op", "s")
    assert (moved.epoch, moved.position) == (session.epoch, 1)
    wait_for(lambda: not fleet.ask_valkey("KEYS", f"rondo:{old_era}:*"))


def test_a_damaged_file_is_a_lost_session_and_is_kept(fleet):
    a = fleet.add()
    opened(fleet.client(a), "s")
    a.stop()
    [file] = (fleet.state / "released").iterdir()
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")

    client = fleet.client(fleet.add())
    with pytest.raises(errors.SessionLostError):
        client.resume("op", "s").export()
    wait_for((fleet.state / "lost" / file.name).exists)
    with pytest.raises(errors.SessionLostError):
        client.open("op", "s")


def test_a_replica_with_another_secret_gets_no_session(fleet):
    (fleet.folder / "other").write_text("another-secret-of-some-length")
    a, b = fleet.add(), fleet.add(peer_secret=fleet.folder / "other")
    opened(fleet.client(a), "s")
    with pytest.raises(errors.SessionUnavailableError, match="another --peer-secret"):
        fleet.client(b, max_attempts=1).resume("op", "s")
    assert a.metric("rondo_fleet_releases_total") == 0

    with plain_channel(a.address) as channel:
        call = channel.unary_unary("/rondo.v1.PeerService/Release").future(b"")
        assert call.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_replica_whose_folder_has_been_deleted_exits(fleet):
    replica = fleet.add()
    shutil.rmtree(fleet.state / "replicas")
    assert replica.exit_code() == 1
    assert "lost its folder's lock" in replica.log


def test_a_replica_that_answers_keeps_its_sessions_though_its_lock_looks_free(fleet):
    first = fleet.add()
    opened(fleet.client(first), "unsaved")
    [lock] = fleet.state.glob("folders/*/lock")
    second = fleet.add()
    # This is how it looks from another host, if flock is local to each.
    (fleet.state / "unlocked").touch()
    (fleet.state / "unlocked").rename(lock)

    second.await_log("answers, yet its lock is free")
    with lock.open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)  # As a peer does while it tests the lock.
        newcomer = fleet.launch()
        assert newcomer.exit_code() == 1
    assert f"{fleet.state} must have flock across hosts" in newcomer.log
    assert fleet.client(second).resume("op", "unsaved").position == 1


def test_a_fleet_takes_over_the_folder_of_a_single_server(fleet):
    alone = fleet.launch_alone().ready()
    session = opened(fleet.client(alone), "s")
    fleet.launch().await_log("in use by another server")
    alone.stop()
    moved = fleet.client(fleet.add()).resume("op", "s")
    assert (moved.epoch, moved.position) == (session.epoch, 1)
    fleet.launch_alone().await_log("is a fleet's")


def test_a_replica_that_is_set_up_wrongly_says_how_and_does_not_serve(fleet):
    fleet.add()
    (fleet.folder / "short").write_text("short")
    mistakes = {
        "another folder than this one": {"state_dir": fleet.folder / "elsewhere"},
        "WRONGPASS": {"valkey_password_file": fleet.folder / "short"},
        "at least 16 bytes": {"peer_secret": fleet.folder / "short"},
        "--peer-host": {"peer_host": "0.0.0.0"},
        "requires --state-dir": {"state_dir": None},
        "requires --peer-secret": {"peer_secret": None},
    }
    replicas = []
    for complaint, flags in mistakes.items():
        replicas.append(fleet.launch(**flags))
        replicas[-1].await_log(complaint)
    fleet.ask_valkey("CONFIG", "SET", "maxmemory-policy", "allkeys-lru")
    waiting = fleet.launch()
    waiting.await_log("must be noeviction")
    waiting.stop()
    # Checked last, since one that went on to serve would log that a little after its complaint.
    for replica in (*replicas, waiting):
        assert "serving gRPC" not in replica.log
