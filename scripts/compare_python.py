#!/usr/bin/env python3
"""Times the installed Python package beside its peers, and prints the peer's time over Tutti's.

torch     torch.distributed's collectives on CPU tensors, beside Gloo
ddp       a step of DistributedDataParallel, beside Gloo; with --rate, each rank is a host of scripts/testnet
numpy     allreduce beside mpi4py, on each MPI of compare_mpi.py
overhead  what a call costs more from Python and from C than from Rust, on one rank
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from typing import Any

from compare_mpi import PEERS, ROOT, install, mpirun, table

RANK = str(ROOT / "scripts/python_bench.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
COLLECTIVES = "allreduce,broadcast,allgather,allgather_list,reduce_scatter,alltoall,reduce,gather,scatter"


def last_line(commands: list[list[str]], environment: dict[str, str]) -> Any:
    """Runs all at once, and returns the JSON that the first ends with."""
    processes = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for command in commands]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit(f"compare_python: {' '.join(commands[0])} failed")
    return json.loads(outputs[0].splitlines()[-1])


def under_torchrun(ranks: int, rate: str | None, *arguments: str) -> Any:
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if rate is None:
        return last_line([[*TORCHRUN, "--standalone", "--nproc-per-node", str(ranks), RANK, *arguments]], environment)
    testnet = ["env", f"TESTNET=python{os.getpid()}", str(ROOT / "scripts/testnet")]
    flags = ["--nnodes", str(ranks), "--master-addr", "10.88.0.1", "--node-rank"]
    try:
        subprocess.run([*testnet, "create", str(ranks), rate], check=True)
        hosts = [[*testnet, "exec", host, *TORCHRUN, *flags, host, RANK, *arguments] for host in map(str, range(ranks))]
        return last_line(hosts, {**environment, "GLOO_SOCKET_IFNAME": "eth0"})
    finally:
        subprocess.run([*testnet, "destroy"], check=True)


def overhead(prefix: Path) -> str:
    import numpy
    import tutti_ccl

    names = {"comm": tutti_ccl.Communicator.threads(1)[0], "data": numpy.zeros(16, "float32")}
    bench = [sys.executable, *"-m tutti_ccl bench allreduce --sizes 64 --place in --format json".split()]
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        subprocess.run(["cc", "-O2", ROOT / "scripts/c_bench.c", *paths, "-ltutti", "-o", f"{folder}/c"], check=True)
        rounds = [
            (
                json.loads(subprocess.check_output(bench, stderr=subprocess.DEVNULL))["results"][0]["time_us"] * 1e3,
                float(subprocess.check_output(f"{folder}/c")),
                timeit.timeit("comm.allreduce(data)", globals=names, number=100_000) * 1e4,
            )
            for _ in range(7)
        ]
    rust, c, python = (statistics.median(column) for column in zip(*rounds, strict=True))
    return f"64 bytes on one rank: Rust {rust:.0f} ns, C {c - rust:+.0f} ns, Python {python - rust:+.0f} ns"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["torch", "ddp", "numpy", "overhead"])
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--sizes", default=",".join(str(64 << shift) for shift in range(0, 21, 4)), help="in bytes")
    parser.add_argument("--collectives", default=COLLECTIVES)
    parser.add_argument("--rate", help="of each host's link, such as 1gbit; it needs root")
    parser.add_argument("--delay", default="0", help="the seconds by which one rank is slow in each step of ddp")
    parser.add_argument("--bucket", default="0", help="the MiB in a bucket of ddp [default: PyTorch's]")
    parser.add_argument("--steps", default="11")
    parser.add_argument("--peers", default=",".join(peer.name for peer in PEERS), help="default: %(default)s")
    parser.add_argument("--folder", type=Path, default=ROOT / ".peers", help="where the MPIs are installed")
    parser.add_argument("--prefix", type=Path, default="/usr/local", help="where scripts/install_c has put the library")
    options = parser.parse_args()

    if options.mode == "overhead":
        return print(overhead(options.prefix.resolve()))
    if options.mode == "numpy":
        runs = []
        for peer in (peer for peer in PEERS if peer.name in options.peers.split(",")):
            prefix = install(peer, options.folder.resolve())
            start, environment = mpirun(peer, prefix, options.ranks)
            environment["MPI4PY_LIBMPI"] = str(min(prefix.glob("lib/libmpi.so.*")))
            runs.append((peer.name, last_line([[*start, sys.executable, RANK, "numpy", options.sizes]], environment)))
    else:
        arguments = (
            [options.sizes, options.collectives]
            if options.mode == "torch"
            else [options.delay, options.bucket, options.steps]
        )
        runs = [("gloo", under_torchrun(options.ranks, options.rate, options.mode, *arguments))]
    print(table(runs))


if __name__ == "__main__":
    main()
