"""Every call of torch.distributed against local arithmetic."""

import functools
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tutti_ccl
import tutti_ccl.torch
from groups import ranks, same
from torch.distributed import ReduceOp

PRELOAD = ["torch"]
pytestmark = pytest.mark.filterwarnings("ignore")

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32, torch.uint64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
COMPLEX = [torch.complex32, torch.complex64, torch.complex128]
ONLY_MOVED = [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint4]
ARITHMETIC = {
    ReduceOp.SUM: torch.add,
    ReduceOp.PRODUCT: torch.mul,
    ReduceOp.MIN: torch.minimum,
    ReduceOp.MAX: torch.maximum,
}
BITWISE = {ReduceOp.BAND: torch.bitwise_and, ReduceOp.BOR: torch.bitwise_or, ReduceOp.BXOR: torch.bitwise_xor}


def table_of(*shape, most=1000):
    """The same on all ranks. Row r is rank r's input."""
    return torch.randint(most, (dist.get_world_size(), *shape), generator=torch.Generator().manual_seed(1))


def strided(tensor):
    wide = tensor.new_zeros((*tensor.shape, 2))
    wide[..., 1] = tensor
    return wide[..., 1]


def every_collective(me, device, layout, is_async):
    n = dist.get_world_size()
    root = n - 1

    def call(function, *arguments, **terms):
        work = function(*arguments, **terms, async_op=is_async)
        work.wait() if is_async else same(work, None)

    def own(tensor):
        return layout(tensor.to(device, copy=True))

    def blank(like):
        return own(torch.full_like(like, -1))

    for length in [0, 3, 70_001]:
        table = table_of(n, length).float()
        mine, column, sums = table[me, 0], table[:, 0], table.sum(0)
        call(dist.all_reduce, data := own(mine))
        same(data, sums[0])
        call(dist.reduce, data := own(mine), root)
        same(data, sums[0] if me == root else mine)
        call(dist.broadcast, data := own(mine), root)
        same(data, column[root])
        call(dist.all_gather, blocks := list(map(blank, column)), own(mine))
        same(blocks, list(column))
        call(dist.all_gather_into_tensor, data := blank(column), own(mine))
        same(data, column)
        call(dist.reduce_scatter, data := blank(mine), list(map(own, table[me])))
        same(data, sums[me])
        call(dist.reduce_scatter_tensor, data := blank(mine), own(table[me]))
        same(data, sums[me])
        call(dist.all_to_all, blocks := list(map(blank, column)), list(map(own, table[me])))
        same(blocks, list(table[:, me]))
        call(dist.all_to_all_single, data := blank(column), own(table[me]))
        same(data, table[:, me])
        call(dist.gather, own(mine), blocks := list(map(blank, column)) if me == root else None, root)
        same(blocks, list(column) if me == root else None)
        call(dist.scatter, data := blank(mine), list(map(own, table[me])) if me == root else None, root)
        same(data, table[root, me])
        call(dist.all_reduce_coalesced, blocks := list(map(own, table[me])))
        same(blocks, list(sums))
        call(dist.all_gather_coalesced, lists := [list(map(blank, row)) for row in table], list(map(own, table[me])))
        same(lists, list(map(list, table)))
        call(dist.barrier)


@ranks(1, 3)
def test_every_collective(me, device):
    for layout in [torch.clone, strided]:
        for is_async in [False, True]:
            every_collective(me, device, layout, is_async)


@ranks(3, hosts=2)
def test_every_collective_across_hosts(me, device):
    assert tutti_ccl.torch.communicator().transport == "tcp"
    every_collective(me, device, torch.clone, True)


@ranks(3)
@pytest.mark.parametrize("dtypes", [INTEGERS[:4], [*INTEGERS[4:], torch.bool], FLOATS, COMPLEX], ids=range(4))
def test_every_type_and_operator(me, device, dtypes):
    for dtype in dtypes:
        # Small enough for every result to be exact in 8 bits.
        table = table_of(3, 19, most=3).to(torch.bool if dtype == torch.bool else torch.int64)
        known = (
            ARITHMETIC if dtype in FLOATS else {ReduceOp.SUM: torch.add} if dtype in COMPLEX else ARITHMETIC | BITWISE
        )
        cases = [(op, table, functools.reduce(function, table)) for op, function in known.items()]
        cases += [] if dtype == torch.bool else [(ReduceOp.AVG, 3 * table, table.sum(0))]
        cases += [(dist._make_nccl_premul_sum(0.5), table, table.sum(0) / 2)] if dtype in FLOATS[:4] else []
        for op, inputs, expected in cases:
            given, expected = inputs[me].to(dtype).to(device), expected.to(dtype).view(torch.uint8)
            dist.all_reduce(data := given.clone(), op)
            same(data.view(torch.uint8), expected)
            dist.reduce(data := given.clone(), 1, op)
            same(data.view(torch.uint8), expected if me == 1 else given.view(torch.uint8))
            dist.reduce_scatter_tensor(data[0], given, op)
            dist.reduce_scatter(data[1], list(given), op)
            same(data[:2].view(torch.uint8), expected[me].expand(2, -1))


@ranks(2)
def test_every_type_travels(me, device):
    table = table_of(2, 16, most=2).to(torch.uint8).to(device)
    for dtype in [*INTEGERS, *FLOATS, *COMPLEX, *ONLY_MOVED, torch.bool]:
        out = torch.zeros_like(table[0])
        dist.all_to_all_single(out.view(dtype), table[me].view(dtype))
        same(out, table[:, me])


@ranks(3)
def test_uneven_sizes_views_and_sparse_tensors(me, device):
    blocks = [torch.full((rank, 2), float(rank), device=device) for rank in range(3)]
    dist.all_gather(out := list(map(torch.zeros_like, blocks)), blocks[me])
    same(out, blocks)
    dist.reduce_scatter(out[me], blocks)
    same(out[me], 3 * blocks[me])
    dist.all_to_all_single(flat := torch.zeros(3, 2, device=device), blocks[me].repeat(3, 1), [0, 1, 2])
    same(flat, torch.cat(blocks))

    # As FSDP does, with the input inside the output.
    dist.all_gather_into_tensor(flat.fill_(me), flat[me])
    same(flat[:, 0], torch.arange(3.0))
    dist.all_reduce(column := torch.ones(1, 3, device=device).T)
    same(column, torch.full((3, 1), 3.0))
    dist.all_reduce(weight := torch.nn.Parameter(torch.ones(2, 3, device=device).T))
    same(weight.data, torch.full((3, 2), 3.0))
    dist.all_gather(
        out := list(torch.zeros(3, 1, dtype=torch.cfloat, device=device)),
        torch.tensor([1j * me], device=device).conj().resolve_conj(),
    )
    same(torch.cat(out), torch.tensor([0, -1j, -2j]))

    table = (table_of(6, 2, most=2) * table_of(6, 1, most=2)).float()
    dist.all_reduce(sparse := table[me].to(device).to_sparse(1))
    same(sparse.to_dense(), table.sum(0))


@ranks(3)
def test_messages(me, device):
    table, previous, following = table_of(100_000).to(device), (me - 1) % 3, (me + 1) % 3
    room = strided(torch.zeros_like(table[0]))
    both = [dist.P2POp(dist.irecv, room, previous), dist.P2POp(dist.isend, strided(table[me]), following)]
    assert all(work.wait() for work in dist.batch_isend_irecv(both))
    same(room, table[previous])
    if me == 0:
        sources = set()
        for _ in range(2):
            sources.add(source := dist.recv(room, tag=7))
            same(room, table[source])
        assert sources == {1, 2} and dist.recv(room, 2, tag=8) == 2
        same(room, -table[2])
    else:
        early = dist.isend(-table[me], 0, tag=8) if me == 2 else None
        dist.send(table[me], 0, tag=7)
        assert early is None or early.wait()


@ranks(3)
def test_objects(me):
    everyones = [{"rank": rank, "text": "x" * 1000 * rank} for rank in range(3)]
    dist.all_gather_object(out := [None] * 3, everyones[me])
    assert out == everyones
    dist.gather_object(everyones[me], out := [None] * 3 if me == 1 else None, 1)
    assert out == (everyones if me == 1 else None)
    dist.broadcast_object_list(out := [everyones[me]], 2)
    assert out == [everyones[2]]
    dist.scatter_object_list(out, everyones if me == 0 else None)
    assert out == [everyones[me]]
    if me < 2:
        (dist.recv_object_list, dist.send_object_list)[me](out, 1 - me)
        assert out == [everyones[1]]


@ranks(4, hosts=2)
def test_a_group_takes_the_transport_that_its_ranks_need(me, device):
    for members, transport in [([[0, 1], [2, 3]], "tcp"), ([[0, 2], [1, 3]], "shm")]:
        group, _ = dist.new_subgroups_by_enumeration(members)
        dist.all_reduce(data := torch.tensor([me], device=device), group=group)
        assert data.item() == sum(dist.get_process_group_ranks(group))
        assert tutti_ccl.torch.communicator(group).transport == transport and dist.get_backend(group) == "tutti"
        dist.destroy_process_group(group)
    if me != 1:
        group = dist.new_group([0, 2, 3], use_local_synchronization=True)
        dist.broadcast(data := torch.tensor([me], device=device), 3, group)
        assert data.item() == 3
    dist.barrier()


@ranks(2)
def test_work_is_asynchronous(me, device):
    other, data = dist.new_group(), torch.ones(1 << 18, device=device)
    if me == 0:
        work = dist.all_reduce(data, async_op=True)
        doubled = work.get_future().then(lambda done: 2 * done.value()[0])
        with pytest.raises(TimeoutError):
            work.wait(timedelta(milliseconds=50))
        assert not work.is_completed() and not doubled.done()
        dist.barrier(other)
        # Nobody waits for the work itself.
        assert (doubled.wait() == 4).all()
        while not work.is_completed():
            time.sleep(0.01)
    else:
        dist.barrier(other)
        dist.all_reduce(data)
    assert (data == 2).all()
    # A callback may wait for a later call.
    again = dist.all_reduce(data, async_op=True).get_future()
    assert (again.then(lambda _: dist.all_reduce(data, async_op=True).get_future().wait()[0]).wait() == 8).all()
    dist.barrier(timeout=timedelta(seconds=30)) if torch.__version__ >= "2.13" else None


@ranks(2)
def test_functional_and_coalesced_collectives(me, device):
    table, world = table_of(2, 5).float().to(device), dist.group.WORLD
    dist.all_reduce(twice := functional.all_reduce(table[me], "sum", world))
    same(twice + 0, 2 * table.sum(0))
    same(functional.all_gather_tensor(table[me], 0, world) + 0, table.flatten(0, 1))
    same(functional.reduce_scatter_tensor(table[me], "avg", 0, world)[0], table.mean(0)[me])
    same(functional.all_to_all_single(table[me], None, None, world) + 0, table[:, me])
    for given in [None, torch.device(device)]:
        with dist._coalescing_manager(device=given, async_ops=True) as batch:
            list(map(dist.all_reduce, data := table[me].clone()))
        batch.wait()
        same(data, table.sum(0))


@ranks(2)
def test_tensors_with_the_communicator(me, device):
    comm = tutti_ccl.torch.communicator()
    shared = tutti_ccl.zeros(comm, (2, 1 << 17), torch.bfloat16, gpu=0 if device == "cuda" else None)
    assert shared.device.type == device
    dist.all_reduce(shared.add_(me + 1))
    assert device == "cuda" or comm.last_route[1] == "zero-copy"
    comm.allreduce(shared)
    assert (shared == 6).all()
    with pytest.raises(tutti_ccl.InvalidError, match="conjugated"):
        comm.split(0).allreduce(torch.ones(2, dtype=torch.cfloat, device=device).conj())


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@ranks(2)
def test_streams_and_graphs(me, device):
    data, side = torch.zeros(1 << 20, device=device), torch.cuda.Stream()
    torch.cuda.synchronize()
    for is_async in [False, True]:
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            work = dist.all_reduce(data.fill_(me + 1), async_op=is_async)
        work.wait() if is_async else torch.cuda.current_stream().wait_stream(side)
        assert (data == 3).all()
    with torch.cuda.stream(side):
        # It blocks even so, and leaves work in its stream.
        summed = dist.all_reduce(data.to_sparse(), async_op=True).get_future()
    assert (summed.wait()[0].to_dense() == 6).all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(data.add_(1))
    graph.replay(), graph.replay()
    assert (data == 18).all()
    dist.barrier()


@ranks(2)
def test_calls_keep_their_order_where_tensors_are_copied(me):
    def late():
        time.sleep(0.1 * me)

    twice = torch.ones(2, 3).T
    late()
    works = [dist.all_reduce(twice, async_op=True) for _ in range(2)]
    assert all(work.wait() for work in works)
    same(twice, torch.full((3, 2), 4.0))

    dist.all_reduce(twice, async_op=True)
    dist.barrier()
    same(twice, torch.full((3, 2), 8.0))

    dense = torch.ones(2, 3)
    late()
    dist.all_reduce(dense, async_op=True)
    dist.all_reduce(dense, dist._make_nccl_premul_sum(0.5))
    late()
    dist.all_reduce(dense, async_op=True)
    dist.all_reduce(dense.T)
    same(dense, torch.full((2, 3), 8.0))


@ranks(2)
def test_the_groups_own_overloads_work_and_leave_sources_alone(me):
    group, expanded = dist.group.WORLD, torch.ones(1).expand(4)
    tensor = expanded if me == 0 else torch.zeros(4)
    group.broadcast(tensor, root=0).wait()
    group.reduce(tensor, 1).wait()
    blocks = [torch.zeros(4), torch.zeros(4)]
    group.allgather(blocks, tensor).wait()
    group.allreduce(blocks[me], op=ReduceOp.MAX).wait()
    same(blocks[me], torch.full((4,), 2.0))
