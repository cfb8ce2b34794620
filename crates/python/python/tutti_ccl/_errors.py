"""The exceptions. A failed collective or message fails its communicator on all ranks."""

import builtins


class Error(RuntimeError):
    """Any failure of Tutti's."""


class InvalidError(Error, ValueError):
    """An argument or a setting is wrong."""


class MismatchError(Error):
    """The ranks made calls that do not go together."""


class PeerError(Error):
    """A rank has died, left, become unreachable or aborted."""

    def __init__(self, message: str, rank: int) -> None:
        super().__init__(message, rank)
        self.rank = rank

    def __str__(self) -> str:
        return str(self.args[0])


class ScheduleError(Error):
    """A schedule is wrong, or there is none as was asked for."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait or a search has run out of time."""
