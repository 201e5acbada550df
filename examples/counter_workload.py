"""A small program with kernels of different kinds, to try hardware counters on.

    gemmgate profile --counters -o before -- python examples/counter_workload.py
    gemmgate profile --counters -o after -- python examples/counter_workload.py --strided
    gemmgate compare before after

It launches the same kernels every time that it runs, which joining the passes relies on.
"""

import argparse

import torch

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--size", type=int, help="of the matrices: 4096 on a GPU, 256 on a CPU")
parser.add_argument("--iterations", type=int, default=10)
parser.add_argument("--strided", action="store_true", help="gather rows in a cache-hostile order")
arguments = parser.parse_args()

on_gpu = torch.cuda.is_available()
device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
size = arguments.size or (4096 if on_gpu else 256)
torch.manual_seed(0)
a, b = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(2))
order = torch.arange(size * size, device=device)
if arguments.strided:
    order = order.view(size, size).t().flatten()
else:
    order = order.view(size, size).flatten().clone()

for _ in range(arguments.iterations):
    product = a @ b  # bound by the matrix units
    skinny = a[:16] @ b  # a GEMM that is bound by memory
    total = product + a  # streams through HBM
    gathered = torch.take(total, order)  # the same kernel and grid, with or without --strided
    weights = torch.softmax(gathered.view(size, size), dim=-1)
    small = skinny[0, :64].sum()  # too short to reach any roof

print(f"{arguments.iterations} iterations on {device}, checksum {weights.sum() + small:.6g}")
