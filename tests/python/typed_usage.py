"""What a user's type checker sees. Never run: tools/test_python.sh gives it to mypy."""

from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import rondo
from rondo.text import Chat


def plain(client: rondo.Client, inputs: dict[str, NDArray[np.float32]]) -> None:
    with client.open("model") as session:
        assert_type(session.fork(), rondo.Session)
        assert_type(session.append(inputs, draft=True), dict[str, NDArray[np.float32]])
        [result] = client.append_all([rondo.Step(session, inputs)])
        assert_type(result, rondo.Result[NDArray[np.float32]])
        with session.generate([1], max_tokens=1, temperature=0.5) as reply:
            assert_type(reply, rondo.Generation)
            assert_type(reply.token_ids, list[int])
    assert_type(client.share("model", 1), rondo.SharedBatch)
    assert_type(Chat(client, "folder").say("a", max_tokens=1, top_k=2), str)

    # Under --strict, each of these comments is an error unless its line has one.
    session.generate([1])  # type: ignore[call-arg]
    session.generate([1], max_tokens=1, temprature=0.5)  # type: ignore[call-arg]
    client.generate([1], top_k="a")  # type: ignore[arg-type]
    Chat(client, "folder").say("a", top_k="a")  # type: ignore[arg-type]
    print(reply.tokens)  # type: ignore[attr-defined]


async def with_asyncio(client: rondo.AsyncClient) -> None:
    async with await client.open() as session:
        assert_type(await session.generate(max_tokens=1), rondo.AsyncGeneration)
