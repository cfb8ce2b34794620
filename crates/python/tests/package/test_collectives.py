"""Results against NumPy's own arithmetic."""

import array
import ctypes
import functools
import mmap
import threading
import time

import numpy as np
import pytest
import tutti_ccl
from jobs import ranks
from tutti_ccl import Communicator

OPERATORS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
# The last is several slices of a call on lists.
LENGTHS = [0, 1, 1000, 150_001]


def values(rank, length, dtype=np.int32, block=0):
    return np.random.default_rng([rank, block]).integers(0, 4 if dtype is not np.int32 else 10**6, length).astype(dtype)


def same(got, expected):
    np.testing.assert_array_equal(got, expected, strict=True)


class OnlyDLPack:
    def __init__(self, wrapped):
        self.__dlpack__, self.__dlpack_device__ = wrapped.__dlpack__, wrapped.__dlpack_device__


def every_collective(comm, calls, finish):
    me, n, root = comm.rank, comm.size, comm.size - 1
    for length in LENGTHS:
        table = np.array([[values(rank, length, block=block) for block in range(n)] for rank in range(n)])
        sums = np.cumsum(table, axis=0, dtype=np.int32)
        own, row = table[me, 0], table[me]
        cases = [
            ("allreduce", {}, own, sums[-1, 0]),
            ("reduce", {"root": root}, own, sums[-1, 0] if me == root else None),
            ("broadcast", {"root": root}, own if me == root else None, table[root, 0]),
            ("scan", {}, own, sums[me, 0]),
            ("shift", {}, own, table[me - 1, 0]),
            ("allgather", {}, own, table[:, 0]),
            ("reduce_scatter", {}, row, sums[-1, me]),
            ("alltoall", {}, row, table[:, me]),
            ("gather", {"root": root}, own, table[:, 0] if me == root else None),
            ("scatter", {"root": root}, row if me == root else None, table[root, me]),
        ]
        for name, terms, given, expected in cases:
            call = functools.partial(getattr(calls, name), **terms)
            out = np.full(0 if expected is None else expected.shape, -1, np.int32)
            finish(call(given, out=out))
            same(out, out if expected is None else expected)

            # In place, the smaller buffer is this rank's block of the larger.
            shapes = [side.shape for side in (given, expected) if side is not None]
            whole = np.full(max(shapes, key=len), -1, np.int32)
            if given is not None:
                (whole if given.ndim == whole.ndim else whole[me])[...] = given
            finish(call(whole))
            if expected is not None:
                same(whole if expected.ndim == whole.ndim else whole[me], expected)

            takes_list, gives_list = (
                name in ("reduce_scatter", "alltoall", "scatter"),
                name in ("allgather", "alltoall", "gather"),
            )
            if takes_list or gives_list:
                out = np.full(0 if expected is None else expected.shape, -1, np.int32)
                blocks = [block.copy() for block in out] if gives_list else out
                finish(
                    call(
                        [block.copy() for block in ([] if given is None else given)] if takes_list else given,
                        out=blocks,
                    )
                )
                if expected is not None:
                    same(np.array(blocks), expected)
    finish(calls.barrier())


@ranks(1, 2, 3)
def test_every_collective(comm):
    every_collective(comm, comm, lambda outcome: same(outcome, None))
    every_collective(comm, comm.nonblocking, lambda request: request.wait())


@ranks(3, hosts=2)
def test_every_collective_across_hosts(comm):
    assert comm.transport == "tcp"
    every_collective(comm, comm, lambda outcome: None)


@ranks(3)
def test_uneven_blocks(comm):
    me, counts = comm.rank, [0, 100_003, 5]
    blocks = [values(rank, count) for rank, count in enumerate(counts)]
    whole = np.concatenate(blocks)
    out, listed = np.empty_like(whole), [np.empty_like(block) for block in blocks]
    comm.allgather(blocks[me], out=out, counts=counts)
    comm.allgather(blocks[me], out=listed)
    same(out, whole), same(np.concatenate(listed), whole)
    for terms in [{"data": whole, "counts": counts}, {"data": blocks}]:
        comm.reduce_scatter(**terms, out=listed[me])
        same(listed[me], 3 * blocks[me])
    comm.scatter(whole, 1, out=listed[me], counts=counts)
    comm.gather(listed[me], 2, out=out, counts=counts)
    same(listed[me], blocks[me]), same(out, whole)
    comm.scatter(blocks if me == 0 else [], out=(own := np.empty_like(blocks[me])), counts=counts)
    comm.gather(-own, 1, out=listed if me == 1 else [], counts=counts)
    same(listed[1], -blocks[1] if me == 1 else listed[1]), same(own, blocks[me])

    # The root receives into a block that it sends.
    rows = np.repeat(np.arange(3), 50_000).reshape(3, -1)
    comm.scatter(list(rows) if me == 0 else [], out=rows[1])
    assert (rows[1] == me).all()

    def parcel(source, to):
        return values(source, 30_000 * source + to, block=to)

    sent, expected = [parcel(me, to) for to in range(3)], [parcel(source, me) for source in range(3)]
    out, listed = np.empty_like(np.concatenate(expected)), [np.empty_like(block) for block in expected]
    comm.alltoall(np.concatenate(sent), out=out, counts=list(map(len, sent)), out_counts=list(map(len, expected)))
    comm.alltoall(sent, out=listed)
    same(out, np.concatenate(expected)), same(np.concatenate(listed), out)
    both_ways = np.full(3 * me + 3, me)
    comm.alltoall(both_ways, counts=[me + peer for peer in range(3)])
    same(both_ways, np.repeat(range(3), [me + peer for peer in range(3)]))


@ranks(3)
@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_every_type_and_operator(comm, wrap):
    for dtype in map(np.dtype, "bBhHiIlLqQefdFD?"):
        everyones = [values(rank, 37, dtype) * dtype.type(1 + 2j if dtype.kind == "c" else 1) for rank in range(3)]
        known = {"f": OPERATORS, "c": {"sum": np.add}}.get(dtype.kind, OPERATORS | BITWISE)
        for name, function in known.items():
            comm.allreduce(wrap(data := everyones[comm.rank].copy()), name)
            same(data, functools.reduce(function, everyones))
        if dtype.kind != "b":
            comm.allreduce(wrap(data := everyones[comm.rank] * 3), "avg")
            same(data, sum(everyones))


@ranks(2)
def test_anything_with_the_buffer_protocol(comm):
    number = comm.rank + 1
    for data in [
        array.array("d", [number]),
        (ctypes.c_int16 * 1)(number),
        bytearray([number]),
        memoryview(bytearray([number])),
    ]:
        comm.allreduce(data)
        assert data[0] == 3
    comm.allreduce(scalar := np.array(number))
    assert scalar == 3
    with mmap.mmap(-1, 4) as mapped:
        comm.allgather([b"ab", b"cd"][comm.rank], out=mapped)
        assert mapped[:] == b"abcd"
    for dtype in ["U3", ">i4", [("Old", "i1"), ("b", "f8")], np.longdouble]:
        expected = np.arange(5).astype(dtype)
        comm.broadcast(data := np.zeros(5, dtype) if comm.rank else expected.copy())
        same(data, expected)


@ranks(2)
def test_shared_buffers_are_not_copied(comm):
    data = tutti_ccl.zeros(comm, (256, 1024), "float32")
    same(data, np.zeros((256, 1024), np.float32))
    view = data[128:]
    del data
    view += comm.rank + 1
    comm.allreduce(view)
    assert comm.last_route[1] == "zero-copy"
    comm.close()
    assert (view == 3).all()
    assert tutti_ccl.zeros(Communicator.threads(1)[0], 0, np.int8).shape == (0,)


def messages(comm):
    me, previous, following = comm.rank, (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    for length in LENGTHS:
        room = np.zeros(length + 2, np.int32)
        comm.send(values(me, length), following, tag=5)
        assert comm.recv(room, previous, tag=5) == (previous, length)
        assert comm.sendrecv(values(me, length, block=1), following, room, previous) == (previous, length)
        same(room[:length], values(previous, length, block=1))
        receive = comm.nonblocking.recv(room, previous)
        # The request keeps the array alive, also when it is dropped itself.
        comm.nonblocking.send(values(me, length, block=2), following)
        assert receive.wait() == receive.wait() == (previous, length) and receive.done()
        same(room[:length], values(previous, length, block=2))
    comm.barrier()
    if me != 0:
        # Rank 1 has left by the time that the others send.
        time.sleep(0.5 * (me > 1))
        comm.send(values(me, 1), 0, tag=2)
        return comm.send(values(me, 70_000), 0, tag=1)
    rooms = np.zeros((comm.size - 1, 70_000), np.int32)
    sources = [request.wait()[0] for request in [comm.nonblocking.recv(room, tag=1) for room in rooms]]
    same(rooms, np.array([values(source, 70_000) for source in sources]))
    assert sorted(sources) == sorted(comm.recv(rooms[0], tag=2)[0] for _ in sources) == [1, 2, 3]


@ranks(4)
def test_messages(comm):
    messages(comm)


@ranks(4, hosts=3)
def test_messages_across_hosts(comm):
    messages(comm)


@ranks(2)
def test_a_nonblocking_call_needs_no_help(comm):
    data, other = np.ones(1 << 20), comm.split(0)
    if comm.rank == 0:
        request = comm.nonblocking.allreduce(data)
        with pytest.raises(TimeoutError):
            request.wait(0.05)
        assert not request.done()
        other.barrier()
        other.barrier()
        request.wait(30)
    else:
        other.barrier()
        comm.allreduce(data)
        other.barrier()
    assert (data == 2).all()


def test_a_wait_releases_the_gil():
    comms, data = Communicator.threads(4, timeout=30), np.ones((4, 8))
    threads = [threading.Thread(target=comm.allreduce, args=[row]) for comm, row in zip(comms, data, strict=True)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert (data == 4).all()


@ranks(4)
def test_groups_and_algorithms(comm):
    row = comm.split(comm.rank // 2, key=comm.size - comm.rank)
    row.broadcast(data := np.array([comm.rank]))
    assert (row.size, row.rank, data[0]) == (2, 1 - comm.rank % 2, comm.rank | 1)
    comm.use_algorithm("allreduce", "ring")
    comm.allreduce(data)
    assert data[0] == 8 and comm.last_route[0] == "ring"
    time.sleep(0.2 * (comm.rank == 2))
    comm.barrier()
    waits = [seconds for _, seconds in comm.lateness()]
    assert waits[2] > 0.1
