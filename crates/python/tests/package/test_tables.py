"""Joins against pandas' merge and pyarrow's."""

import numpy as np
import pytest
import tutti_ccl
from jobs import library, ranks

PRELOAD = ["pandas", "polars", "pyarrow"]


@pytest.fixture(autouse=True)
def libraries(request):
    library("pyarrow"), library("pandas")
    if getattr(request.node, "callspec", None) and request.node.callspec.params.get("name") == "polars":
        library("polars")


def whole_tables():
    import pyarrow as pa

    rng = np.random.default_rng(1)
    keys = [pa.array(rng.integers(0, 300, rows), mask=rng.random(rows) < 0.1) for rows in (500, 400)]
    left = pa.table({"id": keys[0], "name": [f"a name that is long, number {row}" for row in range(500)]})
    return left, pa.table({"key": keys[1], "big": np.arange(400) + 2**60})


def rows(table):
    import pyarrow as pa

    return sorted(
        zip(
            *pa.table(table).select(["name", "big"] if "big" in table.column_names else ["name"]).to_pydict().values(),
            strict=True,
        ),
        key=repr,
    )


@ranks(1, 3)
@pytest.mark.parametrize("name", ["pyarrow", "polars", "pandas"])
def test_a_join_takes_and_returns_each_library(comm, name):
    import pyarrow as pa

    left, right = whole_tables()
    shares = [tutti_ccl.distribute(comm, None if comm.rank else whole, library=name) for whole in (left, right)]
    if name == "pandas":
        shares[0].index = shares[0].index.to_numpy() * 7 % 5
    kinds = {
        "inner": "inner",
        "left": "left outer",
        "right": "right outer",
        "full": "full outer",
        "semi": "left semi",
        "anti": "left anti",
    }
    for how, theirs in kinds.items():
        share = tutti_ccl.join(comm, *shares, on={"id": "key"}, how=how)
        assert type(share) is type(shares[0]) and type(share).__module__.startswith(name)
        result = pa.table(tutti_ccl.collect(comm, share))
        assert result.column_names == ["id", "name", "key", "big"][: 2 if how in ("semi", "anti") else 4]
        assert rows(result) == (rows(left.join(right, "id", "key", theirs)) if comm.rank == 0 else [])


class OnlyAStream:
    def __init__(self, reader):
        self.__arrow_c_stream__ = reader.__arrow_c_stream__


@ranks(2)
def test_streams_options_and_errors(comm):
    import pyarrow as pa

    left, right = (table.rename_columns(["id", table.column_names[1]]) for table in whole_tables())
    own = [table.slice(250 * comm.rank, 250) for table in (left, right)]
    stream = OnlyAStream(pa.RecordBatchReader.from_batches(left.schema, iter(own[0].to_batches(16))))
    share = tutti_ccl.join(comm, stream, own[1], "id", nulls_equal=True, memory_limit=1 << 20)
    comm.allreduce(count := np.array(len(share)))
    assert isinstance(share, tutti_ccl.Table) and count == len(left.to_pandas().merge(right.to_pandas(), on="id"))

    keys = set(tutti_ccl.shuffle_on(comm, own[0], "id")["id"].to_pylist())
    comm.allreduce(count := np.array(len(keys - {None})))
    assert count == len(left["id"].drop_null().unique())

    with pytest.raises(tutti_ccl.InvalidError, match="id, name|name"):
        tutti_ccl.join(comm.split(0), *own, "nothing")

    def failing():
        yield from own[0].to_batches(16)
        raise OSError("the disk is gone")

    source = pa.RecordBatchReader.from_batches(left.schema, failing()) if comm.rank else own[0]
    with pytest.raises(tutti_ccl.Error, match="the disk is gone"):
        tutti_ccl.join(comm, source, own[1], "id")


@ranks(2)
def test_a_table_that_one_rank_cannot_convert_fails_all(comm):
    import pandas as pd

    with pytest.raises(Exception, match="Could not convert"):
        tutti_ccl.collect(comm, pd.DataFrame({"a": [0, "a"] if comm.rank == 0 else [0, 1]}), 1)
    with pytest.raises(tutti_ccl.Error):
        comm.barrier()
