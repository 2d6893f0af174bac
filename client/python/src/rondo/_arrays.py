"""Converts between the caller's arrays and NumPy's. It never imports PyTorch."""

import sys
from typing import Any, Protocol, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from rondo.errors import BadTensorError


class Array(Protocol):
    """A NumPy array or a PyTorch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...


ArrayT = TypeVar("ArrayT", bound=Array)


def to_numpy(name: str, value: object) -> NDArray[Any]:
    """Shares the memory of `value` if that is on the host."""
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")  # Whoever holds a tensor has imported it.
    if torch is None or not isinstance(value, torch.Tensor):
        kind = type(value).__name__
        raise BadTensorError(f"{name!r} is a {kind}, not a NumPy array or a PyTorch tensor")
    if value.dtype == torch.bfloat16:
        return np.asarray(value.view(torch.int16).numpy(force=True)).view(ml_dtypes.bfloat16)
    return np.asarray(value.numpy(force=True))


def from_numpy(array: NDArray[Any], device: object) -> Array:
    """A PyTorch tensor on `device`, or with no device the array itself."""
    if device is None:
        return array
    torch = sys.modules["torch"]
    if array.dtype == ml_dtypes.bfloat16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    moved: Array = tensor.to(device)
    return moved


def device_of(value: object) -> object:
    """The device of a PyTorch tensor, or None for a NumPy array."""
    return None if isinstance(value, np.ndarray) else getattr(value, "device", None)
