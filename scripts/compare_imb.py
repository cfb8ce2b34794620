#!/usr/bin/env python3
"""Checks the measuring loop: its figures for Intel MPI beside those of IMB-MPI1, and its own cost for a call."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from compare_mpi import PEERS, ROOT, build, install, size_name

RANKS = 2
SIZES = [64, 1 << 10, 16 << 10, 256 << 10, 4 << 20]
# IMB's name, and how many of its messages make one of Tutti's sizes.
OPERATIONS = {
    "allreduce": ("Allreduce", 1),
    "reduce_scatter": ("Reduce_scatter_block", RANKS),
    "allgather": ("Allgather", RANKS),
    "alltoall": ("Alltoall", RANKS),
    "broadcast": ("Bcast", 1),
    "sendrecv": ("Sendrecv", 1),
    "p2p": ("PingPong", 1),
}


def output_of(command: list[str], environment: dict[str, str]) -> str:
    return subprocess.run(
        command, env={**os.environ, **environment}, stdout=subprocess.PIPE, check=True, text=True
    ).stdout


def loop_cost(tutti: str, folder: Path) -> None:
    library = folder / "idle.so"
    subprocess.run(
        ["cc", "-O2", "-shared", "-fPIC", "-o", library, ROOT / "crates/cli/tests/cli/faulty_mpi.c"], check=True
    )
    for flags in ([], ["--blocking"]):
        command = [tutti, "bench", "barrier", "--backend", "mpi", "--format", "json", *flags]
        [row] = json.loads(output_of(command, {"TUTTI_MPI_LIBRARY": str(library)}))["results"]
        print(f"a call that does nothing {' '.join(flags)}: {row['mean_us'] * 1e3:.1f} ns")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="how often the two take turns; default: %(default)s")
    options = parser.parse_args()
    tutti, prefix = str(build()), install(PEERS[0], ROOT / ".peers")
    environment = {**PEERS[0].environment, "I_MPI_ROOT": str(prefix), "LD_LIBRARY_PATH": f"{prefix}/lib"}
    environment["PATH"] = f"{prefix}/bin:{os.environ['PATH']}"
    mpirun = [f"{prefix}/bin/mpirun", "-n", str(RANKS)]
    ratios = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        loop_cost(tutti, Path(folder))
        lengths = Path(folder) / "lengths"
        for operation, (name, blocks) in [item for _ in range(options.rounds) for item in OPERATIONS.items()]:
            for size in SIZES:
                calls = str(min(15000, (2 << 30) // size))
                lengths.write_text(f"{size // blocks}\n")
                flags = ["-msglen", str(lengths), "-iter", calls, "-iter_policy", "off", "-root_shift", "off"]
                flags += ["-sync", "off"]
                table = output_of([*mpirun, "IMB-MPI1", name, *flags], environment).splitlines()
                [cells] = [line.split() for line in table if line.split()[:2] == [str(size // blocks), calls]]
                flags = ["--backend", "mpi", "--sizes", str(size), "--iters", calls, "--format", "json"]
                # IMB's buffers come from MPI_Alloc_mem too.
                flags += ["--memory", "shared"]
                [row] = json.loads(output_of([*mpirun, tutti, "bench", operation, *flags], environment))["results"]
                # The column of the slowest rank.
                ratios[operation, size].append(row["time_us"] / float(cells[2 if name == "PingPong" else 3]))
    print("Tutti's figure over IMB's:", *(size_name(size) for size in SIZES), sep="\t")
    for operation in OPERATIONS:
        print(f"{operation:26}", *(f"{statistics.median(ratios[operation, size]):.2f}" for size in SIZES), sep="\t")


if __name__ == "__main__":
    main()
