#!/usr/bin/env python3
"""Times Tutti on one GPU beside the GPU's own copy and, if one is named, beside a CUDA-aware Open MPI."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from compare_mpi import build, size_name

# The least bytes that n ranks on one GPU must read and write, in buffers of the largest size.
TRAFFIC = {"allreduce": (2, 0), "allgather": (1, 1), "reduce_scatter": (1, 1), "alltoall": (2, 0)}


def bench(command: list[str], arguments: str, environment: dict[str, str] | None = None) -> dict[str, Any]:
    # Some builds of Open MPI write to the standard output too.
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        command = [*command, "bench", *arguments.split(), "-o", str(results)]
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        document: dict[str, Any] = json.loads(results.read_text())
    return document


def large(tutti: list[str], ranks: int) -> None:
    # Ten calls a batch, as for the copy.
    flags = "--threads --memory cuda --sizes 256M --dtype f32,bf16 --iters 150"
    run = bench(tutti, f"{','.join(TRAFFIC)} -n {ranks} {flags}")
    copy = run["environment"]["gpu_copy_gbps"]
    print(f"256 MiB, {ranks} threads, as a share of a copy's {copy:.0f} GB/s:")
    for row in run["results"]:
        per_rank, once = TRAFFIC[row["collective"]]
        rate = (per_rank * ranks + once) * row["bytes"] / row["time_us"] / 1e3
        print(f"  {row['collective']} {row['dtype']} {rate / copy:.1%} ({row['time_us']:.0f} us)", flush=True)


def small(tutti: list[str]) -> None:
    for ranks, flag in [(ranks, flag) for ranks in (2, 4, 8) for flag in ("", "--graph")]:
        [row] = bench(tutti, f"allreduce -n {ranks} --threads --memory cuda --sizes 1K {flag}")["results"]
        print(f"1 KiB allreduce, {ranks} threads {flag}: {row['time_us']:.2f} us", flush=True)


def late(tutti: list[str]) -> None:
    arguments = "allreduce -n 8 --threads --memory cuda --sizes 256M --late 3:10 --backend tutti,ordinary"
    ours, ordinary = (row["after_late_us"] for row in bench(tutti, arguments)["results"])
    print(f"256 MiB, 1 of 8 late: {ours:.0f} us after it, {ordinary / ours:.3f}x the ordinary call", flush=True)


def beside_mpi(tutti: list[str], prefix: Path, ranks: int, memory: str) -> None:
    environment = {
        **os.environ,
        **dict.fromkeys(["OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"], str(prefix)),
        "OMPI_MCA_opal_cuda_support": "true",
    }
    mpirun = f"{prefix}/bin/mpirun --allow-run-as-root --mca pml ob1 --mca btl self,smcuda -n {ranks}".split()
    rows = []
    for sizes, calls in [("1K,16K,256K", 300), ("4M", 45), ("64M", 5)]:
        arguments = f"allreduce --backend tutti,mpi --memory {memory} --sizes {sizes} --iters {calls}"
        rows += bench(mpirun + tutti, arguments, environment)["results"]
    pairs = [(ours, theirs["time_us"] / ours["time_us"]) for ours, theirs in zip(rows[::2], rows[1::2], strict=True)]
    cells = [f"{size_name(ours['bytes'])} {ratio:.2f}x ({ours['time_us']:.0f} us)" for ours, ratio in pairs]
    mean = statistics.geometric_mean(ratio for _, ratio in pairs)
    print(f"{ranks} processes, {memory}, MPI / Tutti: {', '.join(cells)}; mean {mean:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", default="large,small,late", help="default: %(default)s")
    parser.add_argument("--open-mpi", type=Path, help="where it is installed; conda-forge's is CUDA-aware")
    parser.add_argument("--tutti", type=Path, help="the binary [default: build it]")
    options = parser.parse_args()
    tutti, parts = [str(options.tutti or build())], options.parts.split(",")
    if "small" in parts:
        small(tutti)
    if "large" in parts:
        for ranks in (2, 4, 8):
            large(tutti, ranks)
    if "late" in parts:
        late(tutti)
    if options.open_mpi:
        for ranks, memory in [(2, "cuda"), (4, "cuda"), (4, "cuda-shared")]:
            beside_mpi(tutti, options.open_mpi.resolve(), ranks, memory)


if __name__ == "__main__":
    main()
