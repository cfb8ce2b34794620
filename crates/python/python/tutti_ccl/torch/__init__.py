"""The back end "tutti" of torch.distributed. Importing this registers it."""

import torch.distributed as dist

from tutti_ccl._errors import InvalidError
from tutti_ccl._native import Communicator
from tutti_ccl.torch._group import NAME, ProcessGroup

__all__ = ["ProcessGroup", "communicator"]


def communicator(group: dist.ProcessGroup | None = None) -> Communicator:
    """The communicator behind a group, by default the world: for `tutti_ccl.zeros`, or for choosing its algorithms."""
    found = dist.group.WORLD if group is None else group
    if not isinstance(found, ProcessGroup):
        raise InvalidError(f'the group does not have the back end "{NAME}", or has not been initialized')
    return found.comm


dist.Backend.register_backend(NAME, ProcessGroup, devices=["cpu", "cuda"])
