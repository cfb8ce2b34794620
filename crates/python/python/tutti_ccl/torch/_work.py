"""The wait for a call of torch.distributed."""

import threading
import time
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from tutti_ccl.torch._call import Call
from tutti_ccl.torch._completers import POOL


class Work(dist.Work):
    """A call that has been made."""

    _future: "Future[list[Tensor]] | None" = None
    _copied: torch.cuda.Event | None = None
    _source = -1

    def __init__(self, call: Call) -> None:
        super().__init__()
        self._call, self._stream, self._lock = call, call.stream, threading.Lock()
        self._requests = call.requests if call.is_async else []
        if call.detours and not call.is_async:
            self._copy_back(call.stream)
        elif self._requests and call.earlier is not None:
            call.earlier[self] = bool(call.detours)

    def _copy_back(self, stream: torch.cuda.Stream | None) -> None:
        with self._lock, torch.inference_mode():
            while self._call.detours:
                tensor, dense = self._call.detours[-1]
                tensor.copy_(dense)
                if stream is not None:
                    self._copied = stream.record_event()
                self._call.detours.pop()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """For CUDA tensors, makes the current stream wait."""
        deadline = time.monotonic() + timeout.total_seconds() if timeout and timeout > timedelta() else None
        stream = self._stream and torch.cuda.current_stream(self._stream.device)
        for request in self._requests:
            left = None if deadline is None else max(deadline - time.monotonic(), 0)
            if received := request.wait(left, stream=stream.cuda_stream if stream else None):
                self._source = received[0]
        if stream is not None and self._stream is not None and stream != self._stream:
            if not self._requests:
                stream.wait_stream(self._stream)
            for tensor in self._call.used:
                tensor.record_stream(stream)
        if self._call.detours:
            self._copy_back(stream)
        if stream is not None and self._copied is not None:
            stream.wait_event(self._copied)
        if self._call.earlier:
            self._call.earlier.pop(self, None)
        return True

    def is_completed(self) -> bool:
        if not all(request.done() for request in self._requests):
            return False
        self._failure()
        return True

    def _failure(self) -> Exception | None:
        try:
            self.wait()
        except Exception as error:
            return error
        return None

    def exception(self) -> Exception | None:
        return self._failure() if self.is_completed() else None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Tensor]:
        return self._call.outputs

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank

    def get_future(self) -> "Future[list[Tensor]]":
        if self._future is not None:
            return self._future
        failures: list[Exception | None] = []

        # A future takes an exception only from a callback. What `set_exception` stores, C++ takes for tensors.
        def conclude(done: "Future[list[Tensor]]") -> list[Tensor]:
            if failures[0] is not None:
                raise failures[0]
            return done.value()

        def complete() -> None:
            # A stream of its own, so that only those who wait for the future wait for the call.
            with torch.Stream(self._stream.device) if self._stream else nullcontext():
                failures.append(self._failure())
                over.set_result(self._call.outputs)

        over: Future[list[Tensor]] = Future(devices=[self._stream.device] if self._stream else None)
        self._future = over.then(conclude)
        if self._requests:
            POOL.submit(complete)
        else:
            complete()
        return self._future


class Batch(dist.Work):
    """The calls between the start and the end of coalescing."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Work] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self.parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self.parts)
