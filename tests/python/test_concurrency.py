import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from processes import PATIENCE_SECONDS
from proxy import Fault, Proxy
from vectors import assert_same_bits, tokens

from rondo import AsyncClient, Client, Step


def test_threads_share_a_client(address, decoded):
    def converse(client):
        with client.open("kda") as session:
            return session.append(tokens(0, 10), split=[1])["output"]

    with Client(address) as client, ThreadPoolExecutor(8) as threads:
        for output in threads.map(converse, [client] * 16):
            assert_same_bits(output, decoded[:10])


@pytest.fixture
def threads():
    """A pool of eight, between which Python switches far more often than usual."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(8) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_threads_fork_one_parent(address, threads):
    with Client(address) as client, client.open("kda") as root:
        children = list(threads.map(lambda _: root.fork(), range(64)))
        assert len({child.id for child in children}) == 64
        for child in children:
            child.close()


@pytest.mark.parametrize("pipelined", [False, True])
def test_threads_that_append_to_one_session_take_turns_or_raise(address, threads, pipelined):
    def step(_):
        with suppress(RuntimeError):
            if not pipelined:
                return [session.append(tokens(0, 2), split=[1])]
            pipeline.send([Step(session, tokens(0, 1)), Step(session, tokens(1, 2))])
            return [True]
        return []

    with Client(address) as client, client.open("kda") as session, client.pipeline() as pipeline:
        calls = sum(map(len, threads.map(step, range(16))))
        while pipeline.pending:
            assert [result.error for result in pipeline.receive()] == [None, None]
        assert session.position == session.info().position == 2 * calls > 0


def test_nothing_comes_between_the_messages_of_an_append(address, decoded):
    def intrude():
        for call in (session.fork, lambda: session.append(tokens(50, 51))):
            with pytest.raises(RuntimeError, match="another call"):
                call()
        intruded_at.append(session.position)

    intruded_at = []
    with Client(address) as client, client.open("kda") as session:
        outputs = session.append(tokens(0, 3), split=[1], should_stop=intrude)
    assert intruded_at == [0, 1, 2]
    assert_same_bits(outputs["output"], decoded[:3])


def test_a_generation_has_one_reader_at_a_time(lm_address):
    async def main(address):
        async with AsyncClient(address) as client, await client.open() as session:
            generation = await session.generate([1], max_tokens=1000)

            async def read():
                return [token async for token in generation]

            reader = asyncio.create_task(read())
            await asyncio.sleep(0)  # It now waits for a response that never comes.
            for call in (read, generation.close, session.stop_generating):
                with pytest.raises(RuntimeError, match="is reading this generation"):
                    await asyncio.wait_for(call(), PATIENCE_SECONDS)
            reader.cancel()
            await asyncio.wait([reader])
            assert len(await session.stop_generating()) == (await session.info()).position - 1

    with closing(Proxy(lm_address)) as proxy:
        proxy.script("Generate", Fault.STALL)
        asyncio.run(main(proxy.address))


def test_tasks_share_a_client(address, decoded):
    async def converse(client):
        async with await client.open("kda") as session:
            return (await session.append(tokens(0, 10), split=[1]))["output"]

    async def main():
        async with AsyncClient(address) as client:
            return await asyncio.gather(*map(converse, [client] * 16))

    for output in asyncio.run(main()):
        assert_same_bits(output, decoded[:10])


def test_the_plain_client_works_inside_an_event_loop(address):
    async def main():
        with Client(address) as client:
            return client.info().model("kda").family

    assert asyncio.run(main()) == "kda"


@pytest.mark.parametrize("method", ["Append", "AppendStream"])
def test_a_cancelled_append_can_be_repeated(proxy, decoded, method):
    async def append(client, session):
        if method == "Append":
            return await session.append(tokens(0, 1))
        async with client.pipeline() as pipeline:
            await pipeline.send([Step(session, tokens(0, 1))])
            return (await pipeline.receive())[0].outputs

    async def main():
        async with AsyncClient(proxy.address) as client, await client.open("kda") as session:
            proxy.script(method, Fault.HOLD_REPLY)
            task = asyncio.create_task(append(client, session))
            assert await asyncio.to_thread(proxy.holding.wait, PATIENCE_SECONDS)
            with pytest.raises(RuntimeError, match="in flight"):
                await session.append(tokens(1, 2))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (session.position, (await session.info()).position) == (0, 1)
            assert_same_bits((await append(client, session))["output"], decoded[:1])
            assert (await session.info()).position == 1

    asyncio.run(main())
