#!/usr/bin/env python3
"""Times Tutti's join beside DuckDB, Polars and DataFusion, on the same tables and cores.

It needs the packages duckdb, polars, datafusion and pyarrow.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compare_mpi import build

QUERY = "select p.key, probe, build from p join b on p.key = b.key"


def engines(folder: Path, threads: int) -> dict[str, Callable[[], int]]:
    """Each has the tables in its own memory, and returns the number of rows that it has materialized."""
    import datafusion
    import duckdb
    import polars
    import pyarrow.ipc

    duck = duckdb.connect(config={"threads": threads})
    fusion = datafusion.SessionContext(datafusion.SessionConfig().with_target_partitions(threads))
    frames = []
    for name in ("probe", "build"):
        table = pyarrow.concat_tables(pyarrow.ipc.open_stream(path).read_all() for path in folder.glob(f"{name}-*"))
        duck.from_arrow(table).create(name[0])
        fusion.register_record_batches(name[0], [table.to_batches(8192)[part::threads] for part in range(threads)])
        frames.append(polars.DataFrame(table).rechunk())
    probe, built = frames
    return {
        "DuckDB": lambda: duck.sql(QUERY).to_arrow_table().num_rows,
        "Polars": lambda: probe.join(built, on="key").height,
        "Polars streaming": lambda: probe.lazy().join(built.lazy(), on="key").collect(engine="streaming").height,
        "DataFusion": lambda: sum(batch.num_rows for batch in fusion.sql(QUERY).collect()),
    }


def median_seconds(run: Callable[[], int], expected_rows: int) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        rows = run()
        times.append(time.perf_counter() - began)
        assert rows == expected_rows
    return statistics.median(times)


FILE_TO_FILE = {
    "DuckDB": "import duckdb; duckdb.sql(f'set threads = {n}; set preserve_insertion_order = false;'"
    "f\"copy (from '{items}' join '{orders}' on l_orderkey = o_orderkey) to 'out.parquet'\")",
    "Polars": "import polars as p; p.scan_parquet(items).join(p.scan_parquet(orders), left_on='l_orderkey',"
    "right_on='o_orderkey', coalesce=False).sink_parquet('out.parquet', compression='snappy', maintain_order=False)",
    "DataFusion": "import datafusion as d; c = d.SessionContext(d.SessionConfig().with_target_partitions(n));"
    "c.read_parquet(orders).join(c.read_parquet(items), left_on='o_orderkey', right_on='l_orderkey')"
    ".write_parquet('out.parquet', compression='snappy')",
}


def file_to_file(tutti: Path, tpch: Path, ranks: int) -> None:
    """Tutti's ranks are threads here, so that one process's peak is all of its memory."""
    items, orders = (str(tpch.resolve() / f"{name}.parquet") for name in ("lineitem", "orders"))
    flags = f"--on l_orderkey=o_orderkey -n {ranks} --threads -o out.parquet".split()
    commands = {"Tutti": [str(tutti.resolve()), "join", items, orders, *flags]}
    for name, code in FILE_TO_FILE.items():
        commands[name] = [sys.executable, "-c", f"n, items, orders = {ranks, items, orders}; {code}"]
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
            print(f"TPC-H, {name}: {time.perf_counter() - began:.1f} s, {usage.ru_maxrss >> 10} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--ranks", type=int, default=2)
    parser.add_argument("--rows", type=int, default=20_000_000, help="of each table, over all ranks")
    parser.add_argument("--cases", default="unique,strings,duplicates,small", help="default: %(default)s")
    parser.add_argument("--tpch", type=Path, help="instead, join orders.parquet and lineitem.parquet in this folder")
    parser.add_argument("--tutti", type=Path, help="the binary [default: build it]")
    options = parser.parse_args()
    os.environ["POLARS_MAX_THREADS"] = str(options.ranks)
    tutti, share = options.tutti or build(), options.rows // options.ranks
    if options.tpch:
        return file_to_file(tutti, options.tpch, options.ranks)
    cases = {
        "unique": f"--build-table-nrows {share}",
        "strings": f"--build-table-nrows {share} --key-type string",
        "duplicates": f"--build-table-nrows {share} --duplicate-build-keys",
        "small": f"--build-table-nrows {10_000 // options.ranks}",
    }
    for case in options.cases.split(","):
        with tempfile.TemporaryDirectory() as folder:
            flags = f"bench join -n {options.ranks} --probe-table-nrows {share} {cases[case]} --format json".split()
            output = subprocess.run([tutti, *flags, "--save-tables", folder], stdout=subprocess.PIPE, check=True).stdout
            ours: dict[str, Any] = json.loads(output)["results"][0]
            peers = engines(Path(folder), options.ranks)
            times = {name: median_seconds(run, ours["output_rows"]) for name, run in peers.items()}
        theirs = ", ".join(f"{name} {seconds:.3f}" for name, seconds in times.items())
        print(
            f"{case}: {min(times.values()) / ours['seconds']:.2f}x; Tutti {ours['seconds']:.3f} s, {theirs}", flush=True
        )


if __name__ == "__main__":
    main()
