"""DDP training that goes on when a rank dies. Kill any, and the result is the same.

    pardev_run -n 3 --max-replacements 9 --spares 1 python examples/replace_torch.py

The lines that end in "# +" are those that plain DDP lacks.
"""

import hashlib
import sys

import torch
import torch.distributed as dist
from torch import nn

import pardev.torch  # +

STEPS = int(sys.argv[1]) if sys.argv[1:] else 5000

torch.manual_seed(0)
teacher = torch.randn(784, 10)
network = nn.Sequential(
    nn.Linear(784, 256), nn.ReLU(), nn.Dropout(0.1), nn.Linear(256, 10)
)
optimizer = torch.optim.Adam(network.parameters())
step = 0

while True:  # +
    try:  # +
        pardev.torch.init_process_group()  # In the place of dist's.
        step = pardev.torch.share_state(step, network, optimizer)  # +
        model = nn.parallel.DistributedDataParallel(network, init_sync=False)
        rank, size = dist.get_rank(), dist.get_world_size()
        while step < STEPS:
            # A step's data and dropout depend on its number, so it can be taken again.
            torch.manual_seed(step * size + rank)
            x = torch.randn(32, 784)
            loss = nn.functional.cross_entropy(model(x), (x @ teacher).argmax(1))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if rank == 0 and step % 100 == 0:
                print(f"step {step}: loss {loss.item():.4f}", flush=True)
        dist.barrier()  # + No rank leaves while another may need its state.
        break  # +
    except RuntimeError as error:  # +
        pardev.torch.rejoin(error)  # +

if rank == 0:
    weights = nn.utils.parameters_to_vector(network.parameters()).detach()
    print("weights:", hashlib.sha256(weights.numpy().tobytes()).hexdigest())
dist.destroy_process_group()
