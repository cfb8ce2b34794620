"""Joins and shuffles of tables whose rows are spread over the ranks.

A table is one of pyarrow, Polars or pandas, or anything else with `__arrow_c_stream__`. A result is of the first
argument's library. For any other it is a `tutti_ccl.Table`, which has `__arrow_c_stream__` too.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from tutti_ccl import _native
from tutti_ccl._errors import Error, InvalidError
from tutti_ccl._native import Communicator

_LIBRARIES = ("pandas", "polars", "pyarrow")


@contextmanager
def _collective(comm: Communicator) -> Iterator[None]:
    """A wrong argument fails the communicator, or the peers would pair their call with this rank's next one."""
    try:
        yield
    except Error:
        # The library has told them, or they all have the same.
        raise
    except BaseException as error:
        comm.abort(repr(error))
        raise


def _library_of(table: object) -> str | None:
    packages = (base.__module__.partition(".")[0] for base in type(table).__mro__)
    return next((package for package in packages if package in _LIBRARIES), None)


def _exportable(table: Any) -> Any:
    if _library_of(table) != "pandas":
        return table
    import pyarrow

    # Its own export would make a column of the index, which pandas' merge drops.
    return pyarrow.Table.from_pandas(table, preserve_index=False)


def _as(library: str | None, result: _native.Table) -> Any:
    if library is None:
        return result
    if library == "polars":
        import polars

        return polars.DataFrame(result)
    import pyarrow

    table = pyarrow.table(result)
    if library == "pyarrow":
        return table
    import pandas

    # By default, integers with nulls would become floats, and lose digits.
    nullable = {
        column.type: pandas.api.types.pandas_dtype(str(column.type).replace("uint", "UInt").replace("int", "Int"))
        for column in table.columns
        if pyarrow.types.is_integer(column.type) and column.null_count
    }
    return table.to_pandas(types_mapper=nullable.get, ignore_metadata=True)


def join(
    comm: Communicator,
    left: Any,
    right: Any,
    on: str | Sequence[str] | Mapping[str, str],
    how: Literal["inner", "left", "right", "full", "semi", "anti"] = "inner",
    *,
    device: Literal["cpu", "cuda"] = "cpu",
    nulls_equal: bool = False,
    memory_limit: int | None = None,
    spill_folder: str | os.PathLike[str] | None = None,
) -> Any:
    """Joins two tables, of which each rank passes its share, and returns this rank's share of the result.

    `on` names the keys, or maps those on the left to those on the right. `memory_limit` is in bytes for this rank.
    """
    with _collective(comm):
        pairs = on.items() if isinstance(on, Mapping) else [(key, key) for key in ([on] if isinstance(on, str) else on)]
        terms = {
            "on": list(pairs),
            "how": how,
            "device": device,
            "nulls_equal": nulls_equal,
            "memory_limit": memory_limit,
            "spill_folder": spill_folder,
        }
        return _as(_library_of(left), _native.join(comm, _exportable(left), _exportable(right), terms))


def shuffle_on(comm: Communicator, table: Any, keys: str | Sequence[str]) -> Any:
    """Brings the rows with equal keys to one rank."""
    with _collective(comm):
        names = [keys] if isinstance(keys, str) else list(keys)
        return _as(_library_of(table), _native.shuffle_on(comm, _exportable(table), names))


def distribute(comm: Communicator, whole: Any, *, library: Literal["pandas", "polars", "pyarrow"] = "pyarrow") -> Any:
    """Spreads one rank's table evenly, as tables of `library`. The other ranks pass `None`."""
    if library not in _LIBRARIES:
        comm.abort(problem := f"unknown library {library!r}; choose from {', '.join(_LIBRARIES)}")
        raise InvalidError(problem)
    with _collective(comm):
        return _as(library, _native.distribute(comm, _exportable(whole)))


def collect(comm: Communicator, share: Any, root: int = 0) -> Any:
    """Brings all rows to the root. The other ranks get none."""
    with _collective(comm):
        return _as(_library_of(share), _native.collect(comm, _exportable(share), root))
