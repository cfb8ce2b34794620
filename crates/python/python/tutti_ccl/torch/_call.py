"""One call of torch.distributed while it is made: its tensors as Tutti takes them."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tutti_ccl._native import Calls, Communicator, Request
from tutti_ccl.torch._order import Unfinished


class Call:
    """Tutti's calls are made within `with`, through `calls`, and their outcomes are added to `requests`."""

    __slots__ = ("comm", "calls", "stream", "is_async", "requests", "outputs", "used", "detours", "earlier")

    def __init__(
        self, comm: Communicator, stream: torch.cuda.Stream | None, is_async: bool, earlier: Unfinished | None
    ) -> None:
        """`earlier` is None for a message, which keeps no order with collectives."""
        self.comm, self.stream, self.is_async, self.earlier = comm, stream, is_async, earlier
        self.calls: Calls[Any, Any] = comm.nonblocking if is_async else comm
        if stream is not None:
            self.calls = self.calls.on_stream(stream.cuda_stream)
        self.requests: list[Request[Any]] = []
        self.outputs: list[Tensor] = []
        self.used: list[Tensor] = []
        # Outputs that are not dense, each with its stand-in.
        self.detours: list[tuple[Tensor, Tensor]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            # The other ranks would wait for this call.
            self.comm.abort(str(error))

    def read(self, tensors: Sequence[Tensor], is_output: bool = False) -> list[Tensor]:
        """The values of each tensor in dense memory, which is its own if it can be."""
        if self.earlier:
            self.earlier.wait_for_writers(tensors, only_copies=True)
        dense = [
            tensor
            if type(tensor) is Tensor
            and tensor.is_contiguous()
            and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())
            else self._stand_in(tensor, is_output)
            for tensor in tensors
        ]
        self.used += dense
        return dense

    def write(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        self.outputs += tensors
        return self.read(tensors, True)

    def keep(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """For outputs that the call leaves as they are on this rank."""
        self.outputs += tensors
        return self.read(tensors)

    def _stand_in(self, tensor: Tensor, is_output: bool) -> Tensor:
        # The result of a functional collective has no memory of its own.
        tensor = (tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor).detach()
        if self.earlier and (tensor.is_conj() or tensor.is_neg() or not tensor.is_contiguous()):
            self.earlier.wait_for_writers([tensor], only_copies=False)
        dense = tensor.resolve_conj().resolve_neg().contiguous()
        if is_output and dense is not tensor:
            self.detours.append((tensor, dense))
        return dense
