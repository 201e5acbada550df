"""Three all-gathers to try `gemmgate collectives` on, and to start your own from.

gemmgate collectives --impl examples/my_collectives.py:ring_all_gather
gemmgate collectives --impl examples/my_collectives.py:HeapAllGather --device cpu
gemmgate collectives --impl examples/my_collectives.py:RacyAllGather --device cpu
"""

import os

import torch
from torch import distributed as dist


def ring_all_gather(output, input):
    """The function form: fill `output`, and leave `input` as it is."""
    rank, size = dist.get_rank(), dist.get_world_size()
    chunks = output.chunk(size)
    chunks[rank].copy_(input)
    for hop in range(size - 1):
        send = dist.P2POp(dist.isend, chunks[(rank - hop) % size], (rank + 1) % size)
        receive = dist.P2POp(dist.irecv, chunks[(rank - hop - 1) % size], (rank - 1) % size)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()


class HeapAllGather:
    """The class form. Shared files stand in for a GPU library's symmetric heap."""

    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.peers = {}

    def allocate(self, count, dtype):
        """Every rank is asked for the same buffers, in the same order."""
        stem = f"{os.environ['GEMMGATE_SCRATCH']}/heap{len(self.peers)}"
        own = torch.from_file(f"{stem}.{self.rank}", shared=True, size=count, dtype=dtype)
        dist.barrier()
        self.peers[own.untyped_storage().data_ptr()] = [
            torch.from_file(f"{stem}.{peer}", shared=True, size=count, dtype=dtype)
            for peer in range(self.size)
        ]
        return own

    def push(self, output, input):
        """`output` is a view into what `allocate` returned, at the same offset on every rank."""
        start = output.storage_offset() + self.rank * input.numel()
        for peer in self.peers[output.untyped_storage().data_ptr()]:
            peer[start : start + input.numel()] = input.view(-1)

    def all_gather(self, output, input):
        dist.barrier()  # every peer has finished reading its last output
        self.push(output, input)
        dist.barrier()  # every peer has finished writing ours


class RacyAllGather(HeapAllGather):
    """Passes any single call. Back to back, it overwrites what a slow peer is still reading."""

    def all_gather(self, output, input):
        self.push(output, input)
        dist.barrier()
