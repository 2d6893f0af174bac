"""Makes `backward()` raise where it would need a gradient through the server.

An output that merely had no history would let `backward()` run along the other paths of the
caller's graph, such as a residual connection, and give wrong gradients in silence.
"""

import sys
from collections.abc import Iterable
from functools import cache
from typing import Any


def recorded(values: Iterable[object]) -> list[Any]:
    """Those values that are tensors whose use autograd would now record."""
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    if torch is None or not torch.is_grad_enabled():
        return []
    return [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]


def refusing_backward(output: Any, sources: list[Any]) -> Any:  # noqa: ANN401
    """`output`, sharing its memory, as a function of `sources` that cannot be differentiated."""
    if not sources:
        return output
    torch = sys.modules["torch"]
    if not isinstance(output, torch.Tensor):
        return output
    with torch.enable_grad():  # A result may be read later, in another mode.
        return _server_function().apply(output.detach, *sources)


class AutogradHistory:
    """Whether a session's state, and so each later output, depends on a recorded tensor."""

    def __init__(self) -> None:
        self.is_recorded = False

    def feed(self, inputs: Iterable[object]) -> list[Any]:
        """Notes tensors that go into the state, and returns the sources of their outputs."""
        sources = recorded(inputs)
        if self.is_recorded and not sources:
            # A stand-in, since the earlier tensors would keep their whole graph alive.
            sources = recorded([sys.modules["torch"].zeros((), requires_grad=True)])
        self.is_recorded |= bool(sources)
        return sources


@cache
def _server_function() -> Any:  # noqa: ANN401
    base: Any = sys.modules["torch"].autograd.Function

    class RondoServer(base):  # type: ignore[misc]
        @staticmethod
        def forward(_: object, make_output: Any, *sources: object) -> object:  # noqa: ANN401
            return make_output()

        @staticmethod
        def backward(_: object, *gradients: object) -> None:
            raise RuntimeError(
                "Rondo computes no gradients: call it under torch.no_grad(), or detach its inputs"
            )

    return RondoServer
