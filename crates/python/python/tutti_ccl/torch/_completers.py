"""The threads that complete futures.

A future's callback may wait for a later future, as PowerSGD's do, so each that is pending has a thread. The standard
executor would wait for the peers when the interpreter exits, and loses count of its idle threads.
"""

import atexit
import os
import queue
import threading
from collections.abc import Callable

from tutti_ccl import _native


class _Pool:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._threads = self._busy = 0

    def submit(self, job: Callable[[], None]) -> None:
        with self._changed:
            if self._busy == self._threads:
                threading.Thread(target=self._serve, name="tutti-future", daemon=True).start()
                self._threads += 1
            self._busy += 1
        self._jobs.put(job)

    def _serve(self) -> None:
        while True:
            try:
                self._jobs.get()()
            except Exception as error:
                threading.excepthook(threading.ExceptHookArgs((type(error), error, error.__traceback__, None)))
            with self._changed:
                self._busy -= 1
                self._changed.notify_all()

    def drain(self) -> None:
        """A thread that is within PyTorch when the interpreter ends would abort the process."""
        _native.close_all()
        with self._changed:
            self._changed.wait_for(lambda: self._busy == 0, timeout=5)


POOL = _Pool()
atexit.register(POOL.drain)
os.register_at_fork(after_in_child=lambda: _Pool.__init__(POOL))
