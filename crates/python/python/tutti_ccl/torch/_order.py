"""Keeps collectives in their order where a tensor is copied before one, or after it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor
from torch.nn import Parameter

if TYPE_CHECKING:
    from tutti_ccl.torch._work import Work


def _memories(tensors: Sequence[Tensor]) -> set[int]:
    return {
        tensor.untyped_storage().data_ptr()
        for tensor in tensors
        if type(tensor) in (Tensor, Parameter) and not tensor.is_sparse
    }


class Unfinished(dict["Work", bool]):
    """A group's collectives that nobody has waited for, oldest first, each with whether it must copy a result back."""

    def tidy(self, is_blocking: bool) -> None:
        """Before a call. One that blocks waits for all earlier ones anyway."""
        for work, copies_back in list(self.items()):
            if is_blocking and copies_back:
                work.wait()
            elif not work.is_completed() and not is_blocking:
                break

    def wait_for_writers(self, tensors: Sequence[Tensor], only_copies: bool) -> None:
        """Waits for those whose results go to the memory of these tensors."""
        works = [work for work, copies_back in list(self.items()) if copies_back or not only_copies]
        memories = _memories(tensors) if works else set()
        for work in works:
            if memories & _memories(work.result()):
                work.wait()
