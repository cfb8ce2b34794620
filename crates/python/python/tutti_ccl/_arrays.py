"""Shared buffers as arrays and tensors."""

import ctypes
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

from tutti_ccl._errors import InvalidError
from tutti_ccl._native import Communicator


class _OnGpu:
    """Bytes that PyTorch and CuPy can adopt."""

    def __init__(self, address: int, size: int) -> None:
        self.__cuda_array_interface__ = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}


def _allocate(comm: Communicator, size: int, gpu: int | None) -> Any:
    # Neither library adopts an empty buffer.
    memory = comm._alloc(size := max(size, 1), gpu)
    adoptable: Any = (
        (ctypes.c_ubyte * size).from_address(memory.address) if gpu is None else _OnGpu(memory.address, size)
    )
    adoptable.owner = memory
    return adoptable


def zeros(comm: Communicator, shape: int | Sequence[int], dtype: Any = "float32", *, gpu: int | None = None) -> Any:
    """A zeroed buffer that the ranks use without a copy when all arrays of a call are such.

    A torch dtype gives a tensor. Any other gives a NumPy array or, on a GPU, one of CuPy. With `gpu`, that device's
    number, this is a collective call.
    """
    extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    if any(extent < 0 for extent in extents):
        raise InvalidError(f"the shape {extents} has a negative extent")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        size = math.prod(extents) * dtype.itemsize
        memory = _allocate(comm, size, gpu)
        if gpu is None:
            return torch.frombuffer(memory, dtype=torch.uint8)[:size].view(dtype).view(extents)
        return torch.as_tensor(memory, device=torch.device("cuda", gpu))[:size].view(dtype).view(extents)

    import numpy

    dtype = numpy.dtype(dtype)
    if dtype.hasobject:
        raise InvalidError("Python objects cannot be shared")
    memory = _allocate(comm, math.prod(extents) * dtype.itemsize, gpu)
    if gpu is None:
        return numpy.ndarray(extents, dtype, memory)

    import cupy

    return cupy.ndarray(extents, dtype, cupy.asarray(memory).data)
