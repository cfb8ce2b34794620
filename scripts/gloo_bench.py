"""Times Gloo as `tutti bench` times its back ends, and prints the same JSON. One process is one rank.

Usage: gloo_bench.py COLLECTIVES BYTES,... ITERATIONS LATE, with torch.distributed's variables set. 0 iterations
means as many as fill the time. LATE is empty, or RANK:MS,... for the time after the last arrival.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def prepare(collective: str, size: int, group: dist.ProcessGroup | None = None) -> Callable[[], object]:
    ranks = dist.get_world_size()
    block = max(size // 4 // ranks, 1)
    whole, other, part = torch.zeros(block * ranks), torch.zeros(block * ranks), torch.zeros(block)
    blocks = [torch.zeros(block) for _ in range(ranks)]
    at_root = blocks if dist.get_rank() == 0 else None
    calls: dict[str, Callable[[], object]] = {
        "allreduce": lambda: dist.all_reduce(whole, group=group),
        "broadcast": lambda: dist.broadcast(whole, 0, group),
        "allgather": lambda: dist.all_gather_into_tensor(whole, part, group),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, group=group),
        "alltoall": lambda: dist.all_to_all_single(other, whole, group=group),
        "allgather_list": lambda: dist.all_gather(blocks, part, group),
        "reduce": lambda: dist.reduce(whole, 0, group=group),
        "gather": lambda: dist.gather(part, at_root, 0, group),
        "scatter": lambda: dist.scatter(part, at_root, 0, group),
    }
    return calls[collective]


def batch(call: Callable[[], object], calls: int) -> float:
    """Seconds a call on the slowest rank."""
    dist.barrier()
    began = time.perf_counter()
    for _ in range(calls):
        call()
    seconds = torch.tensor((time.perf_counter() - began) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def after_late(call: Callable[[], object], delays: dict[int, float]) -> float:
    """The test hosts share one clock."""
    dist.barrier()
    time.sleep(delays.get(dist.get_rank(), 0))
    arrived = time.monotonic()
    call()
    latest = torch.tensor([arrived, time.monotonic()], dtype=torch.float64)
    dist.all_reduce(latest, dist.ReduceOp.MAX)
    return float(latest[1] - latest[0])


def main() -> None:
    collectives, sizes, iterations = sys.argv[1].split(","), map(int, sys.argv[2].split(",")), int(sys.argv[3])
    delays = {int(rank): float(ms) / 1e3 for rank, ms in (late.split(":") for late in sys.argv[4].split(",") if late)}
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    results = []
    for size in sizes:
        for collective in collectives:
            call = prepare(collective, size)
            warm_up = batch(call, 1)
            calls = 1 if iterations else max(1, min(50, int(0.02 / warm_up)))
            seconds = statistics.median(
                after_late(call, delays) if delays else batch(call, calls) for _ in range(iterations or 15)
            )
            results.append({"collective": collective, "backend": "gloo", "bytes": size, "time_us": seconds * 1e6})
    if dist.get_rank() == 0:
        print(json.dumps({"results": results}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
