"""Forks, snapshot files, and servers that restart."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import vectors
from proxy import Fault, Proxy
from servers import MOST_GENERATE_TOKENS, Server, language_model, write_config
from vectors import assert_same_bits, tokens

from rondo import Snapshot, errors

DRAW = {"max_tokens": 1000, "temperature": 1, "seed": 7}


@pytest.fixture
def durable(tmp_path, checkpoint):
    models = [vectors.model("kda"), language_model(checkpoint)]
    config = write_config(
        tmp_path, models, save_interval_seconds=0, max_generate_tokens=MOST_GENERATE_TOKENS
    )
    with Server("--config", config, "--state-dir", tmp_path / "state") as server:
        yield server


def test_a_fork_is_independent_of_its_parent(client, decoded):
    with client.open("kda") as parent:
        parent.append(tokens(0, 3), split=[1])
        parent.keep()
        with parent.fork() as child:
            parent.append(tokens(50, 60))
            assert_same_bits(child.append(tokens(3, 4))["output"], decoded[3:4])
            with pytest.raises(errors.SessionExistsError):
                parent.fork(child.id)
            listed = {s.id: (s.position, s.kept, s.tier) for s in client.sessions("kda")}
            assert listed[parent.id] == (13, True, "device")
            assert listed[child.id] == (4, False, "device")
        parent.keep(False)
        assert not parent.info().kept
        with pytest.raises(errors.NoStateDirError):
            parent.save()


def test_a_file_is_replaced_only_by_a_whole_snapshot(connect, proxy, tmp_path):
    path = tmp_path / "snapshot"
    path.write_text("old")
    path.chmod(0o600)
    with connect(proxy.address, max_attempts=2).open("kda") as session:
        session.append(tokens(0, 5))
        proxy.script("ExportSession", Fault.CUT, Fault.CUT, Fault.CUT, Fault.NONE, Fault.CUT)
        with pytest.raises(errors.TransportError):
            session.export_to(path)
        assert path.read_text() == "old"
        assert session.export_to(path) == 5
        snapshot = session.export()
        with pytest.raises(OSError, match="not a regular file"):
            session.export_to(tmp_path)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (snapshot.data, 0o600)
    assert list(tmp_path.iterdir()) == [path]
    proxy.script("ImportSession", Fault.LOSE_REPLY)
    with connect(proxy.address).import_snapshot("kda", path) as copy:
        assert copy.export() == snapshot


def test_each_fault_of_a_snapshot_has_its_exception(client, tmp_path):
    with client.open("kda") as session:
        data = session.export().data
    newer = data.replace(b'"rondo.format":"1"', b'"rondo.format":"9"')
    for model, damaged, error in [
        ("kda", data[:-1], errors.BadSnapshotError),
        ("kda", data[:-4] + b"\1\0\0\0", errors.BadSnapshotError),
        ("kda", b"", errors.BadSnapshotError),
        ("kda", newer, errors.NewerSnapshotError),
        ("ssd", data, errors.ForeignSnapshotError),
    ]:
        with pytest.raises(error):
            client.import_snapshot(model, Snapshot(0, damaged))
    with pytest.raises(FileNotFoundError):
        client.import_snapshot("kda", tmp_path / "absent")


def test_calls_ride_out_a_restart(connect, durable, decoded):
    client = connect(durable.address, first_contact=0)
    session = client.open("kda")
    session.append(tokens(0, 2), split=[1])
    with client.open("lm") as undisturbed:
        expected = list(undisturbed.generate([1], **DRAW))
    generation = client.open("lm").generate([1], **DRAW)
    durable.stop(clean=True)
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(durable.start)
        assert_same_bits(session.append(tokens(2, 3))["output"], decoded[2:3])
    starting.result()
    assert list(generation) == expected


def test_a_generation_resumes_after_a_restart(connect, durable):
    """The cut makes sure that most of its tokens have not reached the client by the restart."""
    expected = list(connect(durable.address).open("lm").generate([1], **DRAW))
    with closing(Proxy(durable.address)) as proxy:
        proxy.script("Generate", Fault.CUT, lambda: durable.restart(clean=True))
        first_run = durable.process
        assert list(connect(proxy.address).open("lm").generate([1], **DRAW)) == expected
    assert durable.process is not first_run


def lose_second_reply_across_a_restart(proxy, durable):
    proxy.script("Append", Fault.NONE, Fault.LOSE_REPLY, lambda: durable.restart(clean=True))


def test_the_rest_after_a_lost_reply_is_applied_once(connect, durable, decoded):
    with closing(Proxy(durable.address)) as proxy:
        session = connect(proxy.address).open("kda")
        lose_second_reply_across_a_restart(proxy, durable)
        with pytest.raises(errors.ReplyLostError) as failure:
            session.append(tokens(0, 3), split=[1])
        progress = failure.value.progress
        assert_same_bits(progress.outputs["output"], decoded[:1])
        assert_same_bits(session.append(tokens(progress.tokens, 3))["output"], decoded[2:3])
        assert session.info().position == 3


def test_a_lost_reply_without_outputs_is_no_failure(connect, durable):
    with closing(Proxy(durable.address)) as proxy:
        sessions = [connect(server.address).open("lm") for server in (proxy, durable)]
        lose_second_reply_across_a_restart(proxy, durable)
        logits = [s.append_tokens([1, 2, 3], split=[1], readout="logits") for s in sessions]
        assert_same_bits(logits[0]["logits"], logits[1]["logits"])


def test_a_crash_is_reported_as_a_rollback_or_a_loss(connect, durable, decoded):
    client = connect(durable.address)
    session, unsaved = client.open("kda"), client.open("kda")
    session.append(tokens(0, 2), split=[1])
    session.save()
    session.append(tokens(2, 5), split=[1])
    assert session.info().saved_position == 2
    durable.restart(clean=False)

    for call in (lambda: session.append(tokens(5, 6)), session.save, session.fork):
        with pytest.raises(errors.RolledBackError) as failure:
            call()
        assert failure.value.position == 2
    with pytest.raises(errors.SessionLostError):
        unsaved.append(tokens(0, 1))
    resumed = client.resume("kda", session.id)
    assert resumed.info().rolled_back
    assert_same_bits(resumed.append(tokens(2, 3))["output"], decoded[2:3])


@pytest.mark.parametrize(
    "end", [list, lambda generation: generation.close()], ids=["read", "close"]
)
def test_a_crash_ends_a_generation_with_its_position(connect, durable, end):
    session = connect(durable.address).open("lm")
    session.append_tokens([1, 2, 3])
    session.save()
    generation = session.generate(max_tokens=session.model.max_generate_tokens)
    durable.restart(clean=False)
    with pytest.raises(errors.RolledBackError) as failure:
        end(generation)
    assert failure.value.position == 3


def test_a_layer_keeps_its_draft_through_restart_fork_and_import(connect, checkpoint, tmp_path):
    layer = {"checkpoint": str(checkpoint), "index": 1, "same_bits": True}
    config = write_config(tmp_path, [{"name": "layer", "layer": layer}])
    hidden = np.random.default_rng(1).standard_normal((30, 64), np.float32)

    def append(session, start, stop, **options):
        return session.append({"hidden": hidden[start:stop]}, **options)["output"]

    with Server("--config", config, "--state-dir", tmp_path / "state") as server:
        client = connect(server.address)
        undisturbed, moved = client.open("layer"), client.open("layer")
        for session in (undisturbed, moved):
            append(session, 0, 20)
        append(undisturbed, 20, 22)
        expected = append(undisturbed, 25, 30)

        append(moved, 20, 25, draft=True)
        server.restart(clean=True)
        moved.rewind(3)
        copies = [moved.fork(), client.import_snapshot("layer", moved.export())]
        for session in (moved, *copies):
            assert_same_bits(append(session, 25, 30), expected)
