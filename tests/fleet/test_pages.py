"""Sessions with pages, which stay in one place on the volume while their sessions move."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from processes import wait_for
from servers import language_model, write_identities, write_random_checkpoint

from rondo import errors

PAGE_BYTES = 64 << 10


@pytest.fixture
def fleet(fleet):
    checkpoint = write_random_checkpoint(fleet.folder / "checkpoint", "--model-type=llama")
    fleet.configure([language_model(checkpoint)])
    return fleet


def ids(count, seed=0):
    return [(seed + index * index) % 101 for index in range(count)]


def page_files(fleet):
    return set((fleet.state / "pages").iterdir())


def test_a_handover_writes_only_new_pages_and_keeps_every_bit(fleet):
    replicas = [fleet.add(), fleet.add()]
    clients = [fleet.client(replica) for replica in replicas]
    still = clients[0].open("lm", "still")
    clients[0].open("lm", "moving")
    for turn in range(6):
        still.append_tokens(ids(640, turn))
        clients[turn % 2].resume("lm", "moving").append_tokens(ids(640, turn))
    assert clients[0].resume("lm", "moving").export().data == still.export().data
    written = sum(replica.metric("rondo_saved_bytes_total") for replica in replicas)
    assert written // PAGE_BYTES == 60

    assert len(page_files(fleet)) == 1
    clients[1].resume("lm", "moving").close()
    assert not page_files(fleet)


def test_a_dead_replicas_saves_keep_their_pages_and_no_others_remain(fleet):
    first, second = fleet.add(), fleet.add()
    saved = fleet.client(first).open("lm", "saved")
    saved.append_tokens(ids(200))
    saved.save()
    snapshot = saved.export().data
    saved.append_tokens(ids(200))
    kept = page_files(fleet)

    # What a kill leaves in the middle of a removal, and of a first save.
    for id in "half removed", "half saved":
        others = set(fleet.state.rglob("*.safetensors"))
        session = fleet.client(first).open("lm", id)
        session.append_tokens(ids(200))
        session.save()
        [file] = set(fleet.state.rglob("*.safetensors")) - others
        if id == "half removed":
            file.rename(file.with_suffix(".removed"))
        else:
            file.write_bytes(b"")
    assert (len(kept), len(page_files(fleet))) == (1, 3)
    first.kill()

    assert fleet.client(second).resume("lm", "saved").export().data == snapshot
    wait_for(lambda: page_files(fleet) == kept)


def test_a_fleet_takes_over_a_single_servers_pages(fleet):
    alone = fleet.launch_alone().ready()
    session = fleet.client(alone).open("lm", "s")
    session.append_tokens(ids(200))
    snapshot = session.export().data
    alone.stop()
    _, last = fleet.add(), fleet.add()
    assert fleet.client(last).resume("lm", "s").export().data == snapshot


def test_the_fleets_quota_follows_a_session_as_it_grows_and_moves(fleet):
    token = "a" * 16
    identities = [{"name": "ada", "tokens": [token], "max_state_bytes": int(5.5 * PAGE_BYTES)}]
    file = write_identities(fleet.folder, identities)
    a, b = (fleet.client(fleet.add(identities=file), token) for _ in range(2))

    def await_count(pages):
        def counted():
            keys = fleet.ask_valkey("KEYS", "*:usage:ada")
            return keys and int(*fleet.ask_valkey("HGET", *keys, "bytes")) // PAGE_BYTES == pages

        wait_for(counted)

    long = a.open("lm", "long")
    long.append_tokens(ids(3 * 64))
    long.save()
    await_count(3)
    with pytest.raises(errors.QuotaExceededError):
        b.open("lm", "short").append_tokens(ids(3 * 64))

    long.append_tokens(ids(64))
    b.resume("lm", "long")
    await_count(4)
    fleet.ask_valkey("FLUSHALL")
    await_count(4)
    b.resume("lm", "long").close()
    await_count(0)


def test_sessions_that_grow_at_once_on_two_replicas_keep_to_one_quota(fleet):
    token = "a" * 16
    identities = [{"name": "ada", "tokens": [token], "max_state_bytes": int(10.5 * PAGE_BYTES)}]
    file = write_identities(fleet.folder, identities)
    clients = [fleet.client(fleet.add(identities=file), token) for _ in range(2)]
    sessions = [client.open("lm") for client in clients]
    for session in sessions:
        session.append_tokens(ids(64))

    def fill(session):
        with pytest.raises(errors.QuotaExceededError):
            while True:
                session.append_tokens(ids(64))

    with ThreadPoolExecutor() as threads:
        list(threads.map(fill, sessions))
    assert sum(session.position for session in sessions) == 10 * 64
    with pytest.raises(errors.QuotaExceededError):
        sessions[0].fork()

    sessions[1].close()
    fill(sessions[0])
    assert sessions[0].position == 10 * 64


@pytest.mark.parametrize("rolling", [True, False])
def test_sessions_follow_their_weights_through_a_rename(fleet, rolling):
    old = fleet.add()
    session = fleet.client(old).open("lm", "s")
    session.append_tokens(ids(200))
    snapshot = session.export().data
    if not rolling:
        old.stop()
        (fleet.state / "models").unlink()  # As in a folder of version 0.1, which lacks it.
    fleet.configure([language_model(fleet.folder / "checkpoint") | {"name": "renamed"}])
    assert fleet.client(fleet.add()).resume("renamed", "s").export().data == snapshot
