import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from proxy import Fault
from vectors import assert_same_bits, tokens

from rondo import AsyncClient, Client, Step


def test_threads_share_a_client(address, decoded):
    def converse(client):
        with client.open("kda") as session:
            return session.append(tokens(0, 10), split=[1])["output"]

    with Client(address) as client, ThreadPoolExecutor(8) as threads:
        for output in threads.map(converse, [client] * 16):
            assert_same_bits(output, decoded[:10])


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
            assert await asyncio.to_thread(proxy.holding.wait, 10)
            with pytest.raises(RuntimeError, match="in flight"):
                await session.append(tokens(1, 2))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert (session.position, (await session.info()).position) == (0, 1)
            assert_same_bits((await append(client, session))["output"], decoded[:1])
            assert (await session.info()).position == 1

    asyncio.run(main())
