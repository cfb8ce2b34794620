"""Runs a test in several processes, and says what a test lacks."""

import functools
import importlib
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).resolve().parents[3]
TUTTI = [sys.executable, "-m", "tutti_ccl"]
PATIENCE = 120


def skip(need, why):
    assert need not in os.environ.get("TUTTI_TEST_REQUIRE", "").split(","), f"{need} is required, but {why}"
    pytest.skip(f"it needs {need}, but {why}")


def library(name):
    try:
        return importlib.import_module(name)
    except ImportError as error:
        skip("packages", error)


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextmanager
def world():
    import tutti_ccl

    with tutti_ccl.Communicator.world() as comm:
        yield comm


def _rank(module, name, variables, arguments, report):
    os.environ.update(variables)
    # A shell's background job inherits that it is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        test = getattr(importlib.import_module(module), name)
        with test.joining() as first:
            test.body(first, **arguments)
    except BaseException:
        report.send(traceback.format_exc())
    else:
        report.send(None)


def ranks(*sizes, joining=world, hosts=0, killed=(), environment=None):
    """Runs a test in jobs of these sizes. Its first argument is what `joining` yields in each rank.

    With `hosts`, the ranks take turns among so many. `environment` gives variables that a process needs from its start.
    """

    def decorate(body):
        @pytest.mark.parametrize("size", sizes)
        @functools.wraps(body)
        def test(size, **arguments):
            context = multiprocessing.get_context("spawn" if environment else "forkserver")
            # The job is named after a folder, which its ranks may use.
            folder, started = tempfile.TemporaryDirectory(), []
            with mock.patch.dict(os.environ, environment()) if environment else nullcontext():
                for rank in range(size):
                    variables = {
                        "TUTTI_RANK": rank,
                        "TUTTI_WORLD_SIZE": size,
                        "TUTTI_JOB": folder.name,
                        "TUTTI_TIMEOUT": 60,
                    }
                    variables |= {"TUTTI_HOST": rank % hosts} if hosts else {}
                    heard, report = context.Pipe(duplex=False)
                    words = (
                        body.__module__,
                        body.__name__,
                        {k: str(v) for k, v in variables.items()},
                        arguments,
                        report,
                    )
                    started.append((context.Process(target=_rank, args=words), heard))
                    started[-1][0].start()
                    report.close()
            failures = [
                f"rank {rank}: {what}"
                for rank, (process, heard) in enumerate(started)
                if (what := _outcome(process, heard, rank in killed))
            ]
            folder.cleanup()
            assert not failures, "\n".join(failures)

        test.body, test.joining = body, joining
        own = [inspect.Parameter("size", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
        test.__signature__ = inspect.Signature(own + list(inspect.signature(body).parameters.values())[1:])
        return test

    return decorate


def _outcome(process, heard, is_killed):
    try:
        failure = heard.recv() if heard.poll(PATIENCE) else "it hangs"
    except EOFError:
        failure = None
    process.join(0 if failure == "it hangs" else PATIENCE)
    status = process.exitcode
    process.kill()
    return failure or (None if status == (-signal.SIGKILL if is_killed else 0) else f"its status is {status}")
