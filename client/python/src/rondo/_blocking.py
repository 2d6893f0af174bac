"""The plain client: the asyncio classes, made to wait by blocking."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rondo._arrays import Array, ArrayT
from rondo._client import AsyncClient, AsyncSharedBatch
from rondo._credentials import Credentials, FilePath
from rondo._generation import AsyncGeneration, Finish
from rondo._info import GenerationInfo, ModelInfo, ServerInfo, SessionInfo
from rondo._ledger import SessionBase
from rondo._message import Result, SharedStep, Step
from rondo._pipeline import AsyncPipeline
from rondo._retry import RetryPolicy
from rondo._session import AsyncSession
from rondo._shared import SharedBatchBase
from rondo._snapshots import Snapshot
from rondo._tokens import Readout, TokenIds
from rondo._waiter import BlockingWaiter, run


class Generation:
    """An iterator of token ids, each given once however often its stream must be resumed.

    It holds its session until it is read to the end or closed, which `with` does. If the server
    stays out of reach it raises, and can then still go on or be closed.
    """

    def __init__(self, inner: AsyncGeneration) -> None:
        self._inner = inner

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> "Generation":
        return self

    def __next__(self) -> int:
        try:
            return run(self._inner.__anext__())
        except StopAsyncIteration:
            raise StopIteration from None

    @property
    def token_ids(self) -> list[int]:
        """Those received. At the end, exactly those that the state holds after the prompt."""
        return self._inner.token_ids

    @property
    def log_probabilities(self) -> list[float]:
        """One for each token, by the model itself, whatever the sampling."""
        return self._inner.log_probabilities

    @property
    def finish(self) -> Finish | None:
        """None while it runs, or if it was stopped early."""
        return self._inner.finish

    def close(self) -> None:
        """Stops the drawing, and fetches the tokens that were drawn but had not arrived."""
        run(self._inner.close())


class Session(SessionBase):
    """One state on the server. Threads may fork it together, but only one may move it at a time.

    `with` closes it, unless it came from `Client.resume`.
    """

    def __init__(self, inner: AsyncSession) -> None:
        super().__init__(inner._ledger)
        self._inner = inner

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        run(self._inner.__aexit__())

    def append(
        self,
        inputs: Mapping[str, ArrayT],
        *,
        split: Sequence[int] = (),
        draft: bool = False,
        rewind: int = 0,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> dict[str, ArrayT]:
        """Appends any number of tokens, and returns their outputs as arrays of the same kind.

        Each piece is cut into messages of at most the model's `max_append_tokens`, and each
        message commits whole or not at all.

        Args:
            inputs: Every input of the model, by name. The first dimension counts tokens.
            split: The lengths of the pieces, the last one repeating. By default there is one.
            draft: The next append may take back any of these tokens. They must be one message.
            rewind: Takes back this many tokens of the draft, together with the first message.
            show_progress: Draws a bar on standard error, if that is a terminal.
            should_stop: Asked before each message. True raises `errors.CancelledError`.

        Raises:
            RondoError: Its `progress` holds the position reached and the outputs so far.
        """
        return run(
            self._inner.append(
                inputs,
                split=split,
                draft=draft,
                rewind=rewind,
                show_progress=show_progress,
                should_stop=should_stop,
            )
        )

    def append_tokens(
        self,
        token_ids: TokenIds,
        *,
        readout: Readout | None = None,
        split: Sequence[int] = (),
        draft: bool = False,
        rewind: int = 0,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> dict[str, Any]:
        """`append` for a language model. Returns the `readout`, if any, under its own name.

        The logits are those of the token that would come next. The others have a row a token.
        """
        return run(
            self._inner.append_tokens(
                token_ids,
                readout=readout,
                split=split,
                draft=draft,
                rewind=rewind,
                show_progress=show_progress,
                should_stop=should_stop,
            )
        )

    def generate(
        self,
        prompt: TokenIds = (),
        *,
        max_tokens: int,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
        stop_token_ids: TokenIds = (),
        ignore_eos: bool = False,
        show_progress: bool = False,
        should_stop: Callable[[], bool] | None = None,
    ) -> Generation:
        """Appends a prompt of any length, starts to draw tokens, and returns with the first.

        Args:
            prompt: Only what is new. It may be empty, except at position 0.
            max_tokens: At most the model's `max_generate_tokens`.
            temperature: 0 takes the likeliest token.
            top_k: Draws among this many of the likeliest tokens. 0 keeps all.
            top_p: Then among the fewest that hold this share of the probability.
            seed: The same state, settings and seed draw the same tokens. By default it is random.
            stop_token_ids: Any of these is the last, as is any of `model.stop_token_ids`.
            ignore_eos: Draws on past `model.stop_token_ids`, the checkpoint's ends of a text.
            show_progress: Draws a bar for a prompt that takes several messages.
            should_stop: Asked as in `append` during the prompt, and then before each wait for
                tokens. True closes the generation, which still yields all that were drawn.
        """
        return Generation(
            run(
                self._inner.generate(
                    prompt,
                    max_tokens=max_tokens,
                    temperature=temperature,
                    top_k=top_k,
                    top_p=top_p,
                    seed=seed,
                    stop_token_ids=stop_token_ids,
                    ignore_eos=ignore_eos,
                    show_progress=show_progress,
                    should_stop=should_stop,
                )
            )
        )

    def stop_generating(self) -> list[int]:
        """Closes the generation that holds the session, if any, and returns all of its tokens."""
        return run(self._inner.stop_generating())

    def latest_generation(self) -> GenerationInfo | None:
        """The tokens that the session drew last, whoever asked for them."""
        return run(self._inner.latest_generation())

    def rewind(self, tokens: int) -> None:
        """Takes back the last tokens of a draft. If that ends in doubt, it can be repeated."""
        run(self._inner.rewind(tokens))

    def info(self) -> SessionInfo:
        """Asks the server where the session is."""
        return run(self._inner.info())

    def fork(self, id: str | None = None) -> "Session":
        """Creates a session from a copy of the state. If that ends in doubt, it can be repeated."""
        return Session(run(self._inner.fork(id)))

    def save(self) -> None:
        """Returns once no crash of the server can take the session back past its position."""
        run(self._inner.save())

    def keep(self, keep: bool = True) -> None:
        """Exempts the session from expiry, or ends the exemption."""
        run(self._inner.keep(keep))

    def export(self) -> Snapshot:
        """Copies the state, as it stands after the appends that the server has accepted."""
        return run(self._inner.export())

    def export_to(self, path: FilePath) -> int:
        """Streams a snapshot to a file, which it replaces atomically. Returns its position."""
        return run(self._inner.export_to(path))

    def close(self) -> None:
        """Ends the session and frees its state. `WrongEpochError` spares a successor to its id."""
        run(self._inner.close())


class SharedBatch(SharedBatchBase):
    """Tensors in memory that the server shares, for one message at a time. `with` closes it."""

    def __init__(self, inner: AsyncSharedBatch) -> None:
        super().__init__(inner._region)
        self._inner = inner

    def __enter__(self) -> "SharedBatch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Makes the server let go of the memory. The tensors stay valid."""
        run(self._inner.close())


class Pipeline:
    """Sends messages on a stream ahead of their results, for one thread at a time.

    It retries as the client does, and replaces a broken stream. When a step fails for good, those
    sent behind it for the same session fail too, and the next one goes on from the session's
    position. A message that is refused as a whole fails all that were sent behind it.
    """

    def __init__(self, inner: AsyncPipeline) -> None:
        self._inner = inner

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pending(self) -> int:
        """How many messages have been sent and not yet received. The caller must bound this."""
        return self._inner.pending

    def send(self, steps: Iterable[Step[Any]]) -> None:
        """Copies the steps into one message. It waits only for a rewind of these sessions."""
        run(self._inner.send(steps))

    def send_shared(self, batch: SharedBatch, steps: Iterable[SharedStep]) -> None:
        """Likewise for `Client.append_shared`. Leave the batch alone until its results are in."""
        run(self._inner.send_shared(batch, steps))

    def receive(self) -> list[Result[Any]]:
        """Waits for the oldest message, and returns one result for each of its steps."""
        return run(self._inner.receive())

    def close(self) -> None:
        """Ends the stream, which leaves the pending messages in doubt."""
        run(self._inner.close())


class _BlockingClient(AsyncClient):
    _waiter = BlockingWaiter()


class Client:
    """A connection to the server at HOST:PORT. Any number of threads may share it.

    It connects on first use and after a break, and repeats what fails transiently.
    """

    def __init__(
        self,
        address: str,
        retry: RetryPolicy | None = None,
        *,
        credentials: Credentials | None = None,
    ) -> None:
        self._inner = _BlockingClient(address, retry, credentials=credentials)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait_until_ready(self, timeout: float) -> None:
        """Returns as soon as the server is serving, or raises after `timeout` seconds."""
        run(self._inner.wait_until_ready(timeout))

    def info(self) -> ServerInfo:
        """Lists the server's models and limits."""
        return run(self._inner.info())

    def sessions(self, model: str | None = None) -> list[SessionInfo]:
        """Lists the caller's live sessions, of one model or of all."""
        return run(self._inner.sessions(model))

    def open(self, model: str | ModelInfo | None = None, id: str | None = None) -> Session:
        """Creates a session with a zero state: by default of the only model, under a random id."""
        return Session(run(self._inner.open(model, id)))

    def resume(self, model: str | ModelInfo, id: str) -> Session:
        """Goes on from a live session's committed position. A `with` block leaves it open."""
        return Session(run(self._inner.resume(model, id)))

    def close_session(self, model: str | ModelInfo, id: str) -> None:
        """Ends whichever session has this id, even one that is lost and so cannot be resumed."""
        run(self._inner.close_session(model, id))

    def import_state(
        self, model: str | ModelInfo, state: Mapping[str, Array] | Array, *, id: str | None = None
    ) -> Session:
        """Creates a session at position 0 from fp32 tensors. An operator has one, `state`."""
        return Session(run(self._inner.import_state(model, state, id=id)))

    def import_snapshot(
        self,
        model: str | ModelInfo,
        snapshot: Snapshot | FilePath,
        *,
        id: str | None = None,
        show_progress: bool = False,
    ) -> Session:
        """Creates a session from a snapshot, or streams one from a file."""
        return Session(
            run(self._inner.import_snapshot(model, snapshot, id=id, show_progress=show_progress))
        )

    def append_all(self, steps: Iterable[Step[ArrayT]]) -> list[Result[ArrayT]]:
        """Steps many sessions in one message, and returns one result for each step.

        A step that rewinds must be its session's last in the message: any after it are refused.
        """
        return run(self._inner.append_all(steps))

    def share(
        self,
        model: str | ModelInfo,
        max_tokens: int,
        *,
        device: object = None,
        name: str | None = None,
    ) -> SharedBatch:
        """Makes the tensors of one message in memory that a server on this host can reach.

        Args:
            model: An operator or a layer.
            max_tokens: Over all the steps of a message.
            device: A PyTorch device, such as "cuda". By default the tensors are NumPy arrays.
            name: Replaces an earlier batch of that name, such as one that a crash left behind.
        """
        return SharedBatch(run(self._inner.share(model, max_tokens, device=device, name=name)))

    def append_shared(self, batch: SharedBatch, steps: Iterable[SharedStep]) -> list[Result[Any]]:
        """`append_all`, where the steps take their inputs from the batch's rows, in order."""
        return run(self._inner.append_shared(batch, steps))

    def pipeline(self) -> Pipeline:
        """Makes a pipeline, whose first message starts its stream."""
        return Pipeline(self._inner.pipeline())

    def close(self) -> None:
        """Ends the connection. Its sessions stay open on the server."""
        run(self._inner.close())
