import re
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest
import vectors
from proxy import Fault, Proxy
from servers import serve, write_config
from vectors import assert_same_bits, poisoned, tokens

from rondo import Client, SharedStep, errors


@pytest.fixture(scope="module")
def sharing(tmp_path_factory):
    models = [vectors.model("kda"), vectors.model("ssd")]
    config = write_config(
        tmp_path_factory.mktemp("server"), models, max_queued_appends_per_session=2
    )
    with serve("--config", config, "--shared-memory") as address:
        yield address


def fill(batch, *parts):
    for name, array in batch.inputs.items():
        rows = np.concatenate([part[name] for part in parts])
        array[: len(rows)] = rows


def test_steps_take_their_rows_in_order(connect, sharing, decoded):
    client = connect(sharing)
    with ExitStack() as stack:
        batch = stack.enter_context(client.share("kda", 8))
        a, bad, b = (stack.enter_context(client.open("kda")) for _ in range(3))
        names = re.findall(r"/dev/shm/rondo-.*", Path("/proc/self/maps").read_text())
        assert {name.endswith("(deleted)") for name in names} == {True}  # So a crash leaks no file.
        fill(batch, tokens(0, 2), poisoned(tokens(0, 1), 0), tokens(0, 5))
        steps = [SharedStep(a, 2), SharedStep(bad), SharedStep(b, 5, draft=True)]
        first, refused, last = client.append_shared(batch, steps)
        assert_same_bits(first.outputs["output"], decoded[:2])
        assert_same_bits(last.outputs["output"], decoded[:5])
        assert np.shares_memory(last.outputs["output"], batch.output[3:])
        assert isinstance(refused.error, errors.BadValueError)
        fill(batch, tokens(0, 1), tokens(2, 3))
        client.append_shared(batch, [SharedStep(bad), SharedStep(b, rewind=3)])
        assert_same_bits(batch.output[:2], decoded[[0, 2]])
        assert (a.position, bad.position, b.position) == (2, 1, 3)


def test_a_retry_of_some_steps_finds_their_rows(connect, sharing, decoded):
    client = connect(sharing)
    with client.share("kda", 8) as batch, client.open("kda") as a, client.open("kda") as b:
        # Each session's queue holds two, so the rest are sent again, with a gap between them.
        fill(batch, tokens(0, 4), tokens(0, 4))
        results = client.append_shared(batch, [SharedStep(a)] * 4 + [SharedStep(b)] * 4)
        assert [result.position for result in results] == [1, 2, 3, 4] * 2
        assert_same_bits(batch.output, np.concatenate([decoded[:4]] * 2))


def test_two_batches_are_in_flight_through_a_broken_stream(connect, sharing, decoded):
    with ExitStack() as stack:
        proxy = stack.enter_context(closing(Proxy(sharing)))
        proxy.script("AppendStream", Fault.NONE, Fault.LOSE_REPLY, Fault.NONE, Fault.LOSE_REQUEST)
        client = connect(proxy.address)
        batches = [stack.enter_context(client.share("kda", 1)) for _ in range(2)]
        session = stack.enter_context(client.open("kda"))
        pipeline = stack.enter_context(client.pipeline())
        outputs = []
        for t in range(12):
            if pipeline.pending == 2:
                outputs.append(pipeline.receive()[0].outputs["output"].copy())
            fill(batches[t % 2], tokens(t, t + 1))
            pipeline.send_shared(batches[t % 2], [SharedStep(session)])
        with pytest.raises(RuntimeError, match="of its own"):
            pipeline.send_shared(batches[1], [SharedStep(session)])
        assert_same_bits(np.concatenate(outputs), decoded[:10])
        assert proxy.count("AppendStream") > 1


def test_other_tokens_never_get_the_reply_of_a_step_in_doubt(connect, sharing):
    with closing(Proxy(sharing)) as proxy:
        client = connect(proxy.address, max_attempts=1)
        with client.share("kda", 1) as batch, client.open("kda") as session:
            proxy.script("Append", Fault.LOSE_REPLY)
            for t, error in enumerate([errors.TransportError, errors.WrongPositionError]):
                fill(batch, tokens(t, t + 1))
                assert isinstance(
                    client.append_shared(batch, [SharedStep(session)])[0].error, error
                )


def test_a_step_whose_region_is_removed_before_its_retry_runs_once(connect, sharing):
    def remove_region():
        with Client(sharing) as other:
            other.share("kda", 1, name="one").close()

    with closing(Proxy(sharing)) as proxy:
        client = connect(proxy.address)
        with client.open("kda") as session:
            proxy.script("Append", Fault.LOSE_REPLY, remove_region)
            for error in (errors.UnknownRegionError, errors.WrongPositionError):
                with client.share("kda", 1, name="one") as batch:
                    fill(batch, tokens(0, 1))
                    (result,) = client.append_shared(batch, [SharedStep(session)])
                    assert isinstance(result.error, error)
            assert session.info().position == 1


def test_misuse_is_named_and_changes_nothing(connect, sharing, address):
    client = connect(sharing)
    with client.open("kda") as session, client.open("ssd") as other:
        with client.share("kda", 2) as batch:
            with pytest.raises(errors.TooLargeError, match="3 tokens"):
                client.append_shared(batch, [SharedStep(session, 2), SharedStep(session)])
            for step in (SharedStep(other), SharedStep(session, 0)):
                with pytest.raises(errors.BadRequestError, match="1 to 2 tokens of model 'kda'"):
                    client.append_shared(batch, [step])
        error = client.append_shared(batch, [SharedStep(session)])[0].error
        assert isinstance(error, errors.UnknownRegionError)
        assert session.info().position == 0
    with pytest.raises(errors.RondoError, match="--shared-memory"):
        connect(address).share("kda", 1)
