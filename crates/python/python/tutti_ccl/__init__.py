"""Fast, checked collective communication for arrays, tensors and tables.

    comm = tutti_ccl.Communicator.world()
    comm.allreduce(gradient, "avg")

Importing it also gives torch.distributed the back end "tutti".
"""

import atexit
import sys

from tutti_ccl import _native
from tutti_ccl._arrays import zeros
from tutti_ccl._errors import Error, InvalidError, MismatchError, PeerError, ScheduleError, TimeoutError
from tutti_ccl._native import (
    Calls,
    Communicator,
    Request,
    Schedule,
    Table,
    __version__,
    pareto_front,
    plan,
    synthesize,
    verify,
)
from tutti_ccl._tables import collect, distribute, join, shuffle_on

__all__ = [
    "Calls",
    "Communicator",
    "Error",
    "InvalidError",
    "MismatchError",
    "PeerError",
    "Request",
    "Schedule",
    "ScheduleError",
    "Table",
    "TimeoutError",
    "__version__",
    "collect",
    "distribute",
    "join",
    "pareto_front",
    "plan",
    "shuffle_on",
    "synthesize",
    "verify",
    "zeros",
]


def _register_with_torch() -> None:
    import torch.distributed

    if torch.distributed.is_available():
        import tutti_ccl.torch  # noqa: F401


atexit.register(_native.close_all)
if sys.modules.get("torch") is not None:
    _register_with_torch()
