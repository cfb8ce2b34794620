"""Process groups for the tests of the back end."""

import functools
import os
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import jobs
import torch
import torch.distributed as dist
import tutti_ccl  # noqa: F401


@contextmanager
def default_group():
    rank, size = int(os.environ["TUTTI_RANK"]), int(os.environ["TUTTI_WORLD_SIZE"])
    store = Path(os.environ["TUTTI_JOB"], "store")
    torch.set_num_threads(1)
    dist.init_process_group("tutti", f"file://{store}", timedelta(seconds=60), size, rank)
    yield rank
    dist.destroy_process_group()


ranks = functools.partial(jobs.ranks, joining=default_group)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_device=False)
