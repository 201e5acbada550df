# mypy: ignore-errors
"""All-gather and all-to-all in Gluon. triton_kernel.py explains the protocol."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Older versions of Triton call it thread_barrier.
_threads_meet = getattr(gl, "barrier", None) or gl.thread_barrier


def layout(warp_size, warps):
    """Eight neighbouring elements a thread, so that 16-bit types move 16 bytes at a time."""
    return gl.BlockedLayout([8], [warp_size], [warps], [0])


@gluon.jit
def _ranks_meet(flags, peer_flags, RANKS: gl.constexpr):
    slot = 2 * gl.program_id(0)
    awaited = gl.load(flags + slot + 1) + RANKS
    _threads_meet()
    for peer in gl.static_range(RANKS):
        theirs = gl.load(peer_flags + peer).to(flags.dtype)
        gl.atomic_add(theirs + slot, 1, sem="release", scope="sys")
    while gl.atomic_add(flags + slot, 0, sem="acquire", scope="sys") < awaited:
        pass
    gl.store(flags + slot + 1, awaited)
    _threads_meet()


@gluon.jit
def push(
    input,
    outputs,
    flags,
    peer_flags,
    start,
    count,
    RANK: gl.constexpr,
    RANKS: gl.constexpr,
    SCATTER: gl.constexpr,
    BLOCK: gl.constexpr,
    LAYOUT: gl.constexpr,
):
    _ranks_meet(flags, peer_flags, RANKS)
    for block in range(gl.program_id(0) * BLOCK, count, gl.num_programs(0) * BLOCK):
        places = block + gl.arange(0, BLOCK, layout=LAYOUT)
        for turn in gl.static_range(RANKS):
            if SCATTER or turn == 0:
                chunk = input + count * ((RANK + turn) % RANKS) if SCATTER else input
                values = gl.load(chunk + places, places < count)
            output = gl.load(outputs + (RANK + turn) % RANKS).to(input.dtype)
            gl.store(gl.multiple_of(output, 16) + start + places, values, places < count)
    _ranks_meet(flags, peer_flags, RANKS)
