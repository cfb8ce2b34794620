"""One rank of compare_python.py. It times Tutti and a peer in turn, and rank 0 prints pairs of results as JSON.

Usage: python_bench.py numpy SIZES | torch SIZES COLLECTIVES | ddp SECONDS_OF_DELAY BUCKET_MIB STEPS
"""

import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import tutti_ccl

Call = Callable[[], object]
Case = tuple[str, int, tuple[Call, Call]]


def batch(comm: tutti_ccl.Communicator, call: Call, calls: int) -> float:
    """Seconds a call on the slowest rank."""
    comm.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = np.array((time.perf_counter() - began) / calls)
    comm.allreduce(seconds, "max")
    return float(seconds)


def medians(comm: tutti_ccl.Communicator, pair: tuple[Call, Call], rounds: int) -> list[float]:
    """Batches of about 10 ms take turns, so both meet the same noise."""
    counts = [max(1, int(0.01 / min(batch(comm, call, 1) for _ in range(2)))) for call in pair]
    times = [[batch(comm, call, calls) for call, calls in zip(pair, counts, strict=True)] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def beside_mpi4py(comm: tutti_ccl.Communicator, sizes: str) -> Iterator[Case]:
    from mpi4py import MPI

    if MPI.COMM_WORLD.size != comm.size:
        sys.exit(f"mpi4py has loaded an MPI that is not the launcher's: {MPI.Get_library_version()}")
    for size in map(int, sizes.split(",")):
        data, out = np.full(size // 4, 0, np.float32), np.full(size // 4, 0, np.float32)
        theirs = MPI.COMM_WORLD.Allreduce
        yield "allreduce", size, (partial(comm.allreduce, data, out=out), partial(theirs, data, out))
        yield "in place", size, (partial(comm.allreduce, data), partial(theirs, MPI.IN_PLACE, data))


def beside_gloo(sizes: str, collectives: str) -> Iterator[Case]:
    import torch.distributed as dist
    from gloo_bench import prepare

    gloo = dist.new_group(backend="gloo")
    for collective in collectives.split(","):
        for size in map(int, sizes.split(",")):
            yield collective, size, (prepare(collective, size), prepare(collective, size, gloo))


def ddp_steps(delay: float, bucket_mib: int | None) -> Iterator[Case]:
    """25 million parameters, and 4 samples a rank. The last rank sleeps before each backward pass."""
    import torch
    import torch.distributed as dist
    from torch import nn

    def trainer(group: dist.ProcessGroup | None) -> Call:
        layers = [module for _ in range(24) for module in (nn.Linear(1024, 1024), nn.LayerNorm(1024), nn.GELU())]
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(*layers), process_group=group, bucket_cap_mb=bucket_mib
        )
        optimizer, inputs = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(4, 1024)

        def step() -> None:
            optimizer.zero_grad()
            loss = model(inputs).square().mean()
            if delay and dist.get_rank() == dist.get_world_size() - 1:
                time.sleep(delay)
            loss.backward()
            optimizer.step()

        return step

    yield "DDP step", 96 << 20, (trainer(None), trainer(dist.new_group(backend="gloo")))


def main() -> None:
    mode, arguments, rounds = sys.argv[1], sys.argv[2:], 7
    if mode == "numpy":
        comm = tutti_ccl.Communicator.world()
        cases = beside_mpi4py(comm, *arguments)
    else:
        import torch.distributed as dist
        from tutti_ccl.torch import communicator

        # Else the names that all of PyTorch's versions have would be timed with a warning.
        warnings.simplefilter("ignore", FutureWarning)
        dist.init_process_group("tutti")
        comm = communicator()
        cases = (
            beside_gloo(*arguments) if mode == "torch" else ddp_steps(float(arguments[0]), int(arguments[1]) or None)
        )
        rounds = rounds if mode == "torch" else int(arguments[2])
    results = [
        {"collective": name, "bytes": size, "time_us": seconds * 1e6}
        for name, size, pair in cases
        for seconds in medians(comm, pair, rounds)
    ]
    if comm.rank == 0:
        print(json.dumps(results))
    if mode != "numpy":
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
