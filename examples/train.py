"""Trains a small network with DistributedDataParallel, on GPUs if there are any.

torchrun --nproc-per-node 4 examples/train.py
"""

import os

import torch
import torch.distributed as dist
import tutti_ccl  # noqa: F401
from torch import nn

dist.init_process_group("tutti")
rank, size, gpus = dist.get_rank(), dist.get_world_size(), torch.cuda.device_count()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus) if gpus else torch.device("cpu")

torch.manual_seed(0)
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(50):
    inputs = torch.randn(240, 8)[rank::size].to(device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()

dist.all_reduce(loss, dist.ReduceOp.AVG)
if rank == 0:
    print(f"{size} ranks on {device.type}: final loss {loss.item():.5f}")
dist.destroy_process_group()
