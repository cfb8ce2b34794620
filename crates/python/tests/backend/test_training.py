"""DDP and FSDP2 against Gloo and against one process, and what happens when a rank fails."""

import functools
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import tutti_ccl
from groups import ranks
from jobs import PATIENCE, ROOT, die, output_of, skip
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

PRELOAD = ["torch", "torch._dynamo", "torch.distributed.fsdp"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
EXAMPLE = ROOT / "examples/train.py"


def transformer(device):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(17, 32), *layers, nn.Linear(32, 17)).to(device)


def train(model, device, part=slice(None), steps=12):
    """The losses on a part of each batch, in learning to add 1."""
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    for step in range(steps):
        tokens = torch.randint(17, (12, 8), generator=torch.Generator().manual_seed(step))[part].to(device)
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 17)
        optimizer.zero_grad(), loss.backward(), optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def check_against_one_process(losses, device):
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    torch.testing.assert_close(losses, train(transformer(device), device), rtol=1e-3, atol=1e-4)
    assert losses[-1] < losses[0] / 4


def sharded(model, mesh):
    for module in [model[1], model[2], model]:
        fully_shard(module, mesh=mesh)
    return model


@ranks(2, 3)
def test_ddp_and_fsdp_give_the_losses_of_gloo(me, device):
    groups, part = [dist.group.WORLD, dist.new_group(backend="gloo")], slice(me, None, dist.get_world_size())
    wrappers = [
        lambda model, group: DistributedDataParallel(model, process_group=group, bucket_cap_mb=0.02),
        lambda model, group: DistributedDataParallel(model, process_group=group, find_unused_parameters=True),
        lambda model, group: sharded(model, DeviceMesh.from_group(group, device)),
    ]
    for wrap in wrappers:
        ours, gloos = (train(wrap(transformer(device), group), device, part) for group in groups)
        torch.testing.assert_close(ours, gloos, rtol=1e-4, atol=1e-5)
        check_against_one_process(ours, device)


@ranks(4)
def test_hybrid_sharding(me, device):
    model = sharded(transformer(device), init_device_mesh(device, (2, 2), mesh_dim_names=("copies", "shards")))
    check_against_one_process(train(model, device, slice(me, None, 4)), device)
    assert model[0].weight.full_tensor().shape == (17, 32)


@ranks(2)
def test_hooks_and_sparse_gradients(me, device):
    state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
    for hook in [(None, default_hooks.fp16_compress_hook), (state, powerSGD_hook.powerSGD_hook), None]:
        model = transformer(device)
        model[0].sparse = hook is None
        model = DistributedDataParallel(model)
        if hook:
            model.register_comm_hook(*hook)
        losses = train(model, device, slice(me, None, 2))
        dist.all_gather_object(weights := [None, None], [weight.cpu() for weight in model.parameters()])
        # On a GPU, the optimizer adds sparse gradients in no fixed order.
        torch.testing.assert_close(*weights, rtol=0, atol=0 if hook else 1e-5)
        assert losses[-1] < losses[0] / 2
    check_against_one_process(losses, device)


@ranks(3, killed=[2])
@pytest.mark.parametrize("during", ["call", "work", "ddp"])
def test_a_killed_rank_raises_on_the_others(me, device, during):
    model, data = DistributedDataParallel(transformer(device)), torch.ones(3, device=device)
    train(model, device, steps=3)
    dist.barrier()
    if me == 2:
        time.sleep(0.3), die()
    calls = {
        "call": lambda: dist.all_reduce(data),
        "work": lambda: dist.all_reduce(data, async_op=True).wait(),
        "ddp": lambda: train(model, device),
    }
    with pytest.raises(RuntimeError, match="rank 2 died"):
        calls[during]()


@ranks(2)
def test_mistakes_raise_on_all_ranks(me):
    with pytest.raises(tutti_ccl.MismatchError, match="5 x f32.*6 x f32"):
        dist.all_reduce(torch.ones(5 + me), group=dist.new_group())
    group = dist.new_group()
    with pytest.raises(tutti_ccl.Error, match="cannot cut 3 rows"):
        dist.all_to_all_single(torch.ones(2 + me), torch.ones(2 + me), group=group)
    group = dist.new_group(timeout=timedelta(seconds=2))
    if me == 0:
        work = dist.barrier(group, async_op=True)
        with pytest.raises(RuntimeError, match="waited 2s for rank 1"):
            work.get_future().wait()
        assert isinstance(work.exception(), TimeoutError)
    dist.barrier()


def test_a_rank_exits_with_a_future_pending():
    script = """if True:
        import threading, torch, torch.distributed as dist, tutti_ccl.torch
        from datetime import timedelta
        store, groups = dist.HashStore(), []
        join = lambda rank: groups.append(tutti_ccl.torch.ProcessGroup(store, rank, 2, timedelta(hours=1)))
        (other := threading.Thread(target=join, args=[1])).start(), join(0), other.join()
        groups[0].allreduce(torch.ones(1)).get_future().add_done_callback(lambda _: print("ended"))"""
    assert output_of(sys.executable, "-c", script) == "ended\n"


@functools.cache
def loss_of_one_process():
    return final_loss(output_of(*TORCHRUN, "--standalone", "--nproc-per-node", 1, EXAMPLE))


def final_loss(printed):
    return float(re.search(r"final loss (\S+)", printed)[1])


def test_torchrun_on_one_host():
    printed = output_of(*TORCHRUN, "--standalone", "--nproc-per-node", 2, EXAMPLE)
    assert "2 ranks" in printed and final_loss(printed) == pytest.approx(loss_of_one_process(), rel=0.01)


def test_torchrun_on_two_hosts():
    testnet = ["env", f"TESTNET=torch{uuid.uuid4().hex[:6]}", ROOT / "scripts/testnet"]
    try:
        if (made := subprocess.run([*testnet, "create", "2"], capture_output=True, text=True)).returncode:
            skip("namespaces", made.stderr.strip())
        flags = "--nnodes 2 --nproc-per-node 1 --master-addr 10.88.0.1 --node-rank".split()
        hosts = [
            subprocess.Popen(
                [*testnet, "exec", host, *TORCHRUN, *flags, host, EXAMPLE], stdout=subprocess.PIPE, text=True
            )
            for host in "01"
        ]
        try:
            printed = [host.communicate(timeout=PATIENCE)[0] for host in hosts][0]
        finally:
            [host.terminate() for host in hosts]
        assert [host.returncode for host in hosts] == [0, 0]
        assert "2 ranks" in printed and final_loss(printed) == pytest.approx(loss_of_one_process(), rel=0.01)
    finally:
        subprocess.run([*testnet, "destroy"], capture_output=True)


def test_either_order_of_imports_and_a_second_start():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = f"""if True:
        import sys
        __import__(sys.argv[1]), __import__(sys.argv[2])
        import torch, torch.distributed as dist
        rank = int(sys.argv[1] == "torch")
        store = dist.TCPStore("127.0.0.1", {port}, 2, rank == 0)
        device = torch.device("cuda", 0) if torch.cuda.is_available() else None
        for _ in range(2):
            dist.init_process_group("tutti", store=store, rank=rank, world_size=2, device_id=device)
            mesh = dist.init_device_mesh("cuda" if device else "cpu", (1, 2))
            dist.all_reduce(data := torch.ones(1, device=device), group=mesh.get_group(1))
            print(data.item())
            dist.destroy_process_group()"""
    # One rank does without PyTorch's loading of plug-ins.
    starts = [(["tutti_ccl", "torch"], "1"), (["torch", "tutti_ccl"], "0")]
    both = [
        subprocess.Popen(
            [sys.executable, "-c", script, *order],
            env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": flag},
            stdout=subprocess.PIPE,
            text=True,
        )
        for order, flag in starts
    ]
    try:
        assert [rank.communicate(timeout=PATIENCE)[0] for rank in both] == ["2.0\n2.0\n"] * 2
    finally:
        [rank.kill() for rank in both]
