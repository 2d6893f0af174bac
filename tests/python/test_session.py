import io

import numpy as np
import pytest
import vectors
from servers import serve_vectors
from vectors import assert_same_bits, poisoned, relative_error, tokens

from rondo import Step, errors


@pytest.mark.parametrize("split", [(), (1, 20, 7)])
@pytest.mark.parametrize("name", vectors.NAMES)
def test_matches_the_vectors(client, name, split):
    inputs, expected = vectors.load(name, "input"), vectors.load(name, "expected")
    if (vectors.FOLDER / name / "initial.safetensors").exists():
        session = client.import_state(name, vectors.load(name, "initial")["state"])
    else:
        session = client.open(name)
    with session:
        output = session.append(inputs, split=split)["output"]
        snapshot = session.export()
    assert output.dtype == session.model.outputs[0].dtype
    assert output.flags.writeable
    assert relative_error(output, expected["output"]) < (1e-4 if output.itemsize == 4 else 1e-2)
    assert relative_error(snapshot.state["state"], expected["state"]) < 1e-4
    assert snapshot.position == session.position == len(output)


def test_describes_the_server(client):
    client.wait_until_ready(5)
    server = client.info()
    assert [model.name for model in server.models] == vectors.NAMES
    assert server.max_message_bytes == 48 << 10
    assert {t.name: (t.dtype, t.shape) for t in server.model("kda").inputs} == {
        name: (array.dtype, array.shape[1:]) for name, array in tokens(0, 1).items()
    }
    with pytest.raises(errors.UnknownModelError, match="'nope'; the server has diagonal"):
        client.open("nope")


def test_a_session_lasts_for_its_with_block(client):
    with client.open("kda") as session:
        with pytest.raises(errors.SessionExistsError):
            client.open("kda", session.id)
        with pytest.raises(errors.SessionExistsError):
            client.import_state("kda", session.export().state, id=session.id)
    with pytest.raises(errors.SessionClosedError):
        session.append(tokens(0, 1))
    with pytest.raises(errors.SessionClosedError):
        session.export()
    with client.open("kda", session.id) as successor:
        with pytest.raises(errors.WrongEpochError):
            session.close()
        assert successor.info().epoch == successor.epoch != session.epoch
    with pytest.raises(errors.UnknownSessionError):
        client.resume("kda", "never opened")


def test_the_old_object_is_stale_once_a_resumed_one_appends(client, decoded):
    old = client.open("kda")
    old.append(tokens(0, 3), split=[1])
    with client.resume(old.model, old.id) as new:
        assert_same_bits(new.append(tokens(3, 4))["output"], decoded[3:4])
        with pytest.raises(errors.WrongPositionError) as failure:
            old.append(tokens(3, 4))
    assert (failure.value.position, old.position) == (4, 3)
    new.close()


def test_a_with_block_does_not_close_a_resumed_session(client):
    with client.open("kda") as session:
        with pytest.raises(KeyError), client.resume("kda", session.id) as resumed:
            resumed.append(tokens(0, 2))
            raise KeyError
        with client.resume("kda", session.id) as resumed:
            assert resumed.position == 2
        assert session.info().position == 2
        client.close_session("kda", session.id)
        with pytest.raises(errors.SessionClosedError):
            session.info()


def test_an_imported_copy_goes_on_like_its_original(client):
    with client.open("kda") as session:
        session.append(tokens(0, 20))
        snapshot = session.export()
        with client.import_snapshot("kda", snapshot) as copy:
            outputs = [s.append(tokens(20, 40))["output"] for s in (session, copy)]
    assert_same_bits(*outputs)
    assert copy.position == 40


def test_a_failure_gives_the_position_and_the_outputs_so_far(client):
    with client.open("kda") as session, client.open("kda") as undisturbed:
        expected = undisturbed.append(tokens(0, 83))["output"]
        cut = session.model.max_append_tokens
        with pytest.raises(errors.BadValueError) as failure:
            session.append(poisoned(tokens(0, 83), cut + 1))
        progress = failure.value.progress
        assert progress.tokens == progress.position == session.info().position == cut
        assert_same_bits(progress.outputs["output"], expected[:cut])
        assert_same_bits(session.append(tokens(cut, 83))["output"], expected[cut:])


def test_stops_between_messages_on_request(client, decoded):
    with client.open("kda") as session, pytest.raises(errors.CancelledError) as failure:
        session.append(tokens(0, 9), split=[1], should_stop=lambda: session.position == 2)
    assert_same_bits(failure.value.progress.outputs["output"], decoded[:2])


def test_takes_no_tokens_and_strided_arrays(client, decoded):
    with client.open("kda") as session:
        assert session.append({})["output"].shape == (0, 2, 128)
        assert session.append(tokens(0, 0))["output"].shape == (0, 2, 128)
        strided = {name: np.asfortranarray(array) for name, array in tokens(0, 4).items()}
        assert_same_bits(session.append(strided, split=[1])["output"], decoded[:4])


ONE = tokens(0, 1)


@pytest.mark.parametrize(
    ("inputs", "options", "error", "cause"),
    [
        ({"q": ONE["q"]}, {}, errors.BadTensorError, r"takes .*'beta'.*, and got \['q'\]"),
        (ONE | {"w": ONE["q"]}, {}, errors.BadTensorError, "and got .*'w'"),
        (ONE | {"k": ONE["k"].astype("f4")}, {}, errors.BadTensorError, "'k' is float32"),
        (ONE | {"v": tokens(0, 2)["v"]}, {}, errors.BadTensorError, r"'v' .* \(2, 2, 128\)"),
        (ONE | {"g": [0.0]}, {}, errors.BadTensorError, "'g' is a list"),
        (ONE["q"], {}, errors.BadTensorError, "map names to tensors"),
        (ONE, {"split": [1, 0]}, errors.BadRequestError, "must be positive"),
        (ONE, {"rewind": -1}, errors.BadRequestError, "rewind -1"),
        (ONE, {"rewind": 1}, errors.BeyondDraftError, "draft"),
        (tokens(0, 2), {"draft": True, "split": [1]}, errors.BadRequestError, "cut into 2"),
        (tokens(0, 9), {"draft": True}, errors.TooLargeError, "draft"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(client, decoded, inputs, options, error, cause):
    with client.open("kda") as session:
        with pytest.raises(error, match=cause) as failure:
            session.append(inputs, **options)
        assert failure.value.progress.tokens == 0
        assert_same_bits(session.append(ONE)["output"], decoded[:1])


def test_refuses_bad_states_and_ids(client):
    state = vectors.load("kda", "initial")["state"]
    with pytest.raises(errors.BadTensorError, match="float64"):
        client.import_state("kda", state.astype("f8"))
    with pytest.raises(errors.BadValueError):
        client.import_state("kda", state * np.nan)
    with pytest.raises(errors.BadTensorError, match=r"is \['state'\], not \['h'\]"):
        client.import_state("kda", {"h": state})
    for id in ("", "é" * 10_000):
        with pytest.raises(errors.BadRequestError):
            client.open("kda", id)


def test_a_full_server_refuses_a_session(connect, tmp_path):
    with serve_vectors(tmp_path, ["kda"], max_sessions=1) as address:
        client = connect(address)
        with client.open("kda"), pytest.raises(errors.PoolFullError):
            client.open("kda")


def test_rewound_tokens_leave_no_trace(client, decoded):
    with client.open("kda") as session:
        session.append(tokens(0, 4), draft=True)
        output = session.append(tokens(1, 5), draft=True, rewind=3)["output"]
        assert_same_bits(output, decoded[1:5])
        session.rewind(1)
        assert (session.position, session.info().rewindable_tokens) == (4, 3)
        output = session.append(tokens(2, 6), rewind=2, split=[1])["output"]
        assert_same_bits(output, decoded[2:6])


def test_each_step_of_a_message_has_its_own_result(client, decoded):
    with client.open("kda") as a, client.open("kda") as b:
        steps = [Step(a, ONE), Step(b, poisoned(ONE, 0)), Step(a, tokens(1, 2))]
        first, bad, second = client.append_all(steps)
        assert (a.position, b.position) == (2, 0)
    assert_same_bits(first.outputs["output"], decoded[:1])
    assert_same_bits(second.outputs["output"], decoded[1:2])
    assert (first.error, first.position, first.replayed) == (None, 1, False)
    assert isinstance(bad.error, errors.BadValueError)
    with pytest.raises(errors.BadValueError):
        _ = bad.outputs
    assert client.append_all([]) == []


def test_a_malformed_step_stops_its_whole_message(client, decoded):
    with client.open("kda") as session:
        with pytest.raises(errors.BadTensorError):
            client.append_all([Step(session, ONE), Step(session, {"q": ONE["q"]})])
        assert_same_bits(session.append(ONE)["output"], decoded[:1])


def test_a_step_behind_a_refused_rewind_does_not_run(client):
    with client.open("kda") as session:
        session.append(ONE)
        results = client.append_all([Step(session, ONE, rewind=1), Step(session, ONE)])
        assert [bool(result.error) for result in results] == [True, True]
        assert session.info().position == 1


@pytest.mark.parametrize("terminal", [True, False])
def test_shows_progress_only_on_a_terminal(client, monkeypatch, terminal):
    class Stderr(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr("sys.stderr", stderr := Stderr())
    with client.open("kda") as session:
        session.append(tokens(0, 83), show_progress=True)
        client.import_snapshot("kda", session.export(), show_progress=True).close()
    shown = stderr.getvalue()
    assert "83/83" in shown and "131k/131k" in shown if terminal else not shown
