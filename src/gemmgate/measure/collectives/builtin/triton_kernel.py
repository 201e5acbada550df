# mypy: ignore-errors
"""All-gather and all-to-all in Triton. Import this only once TRITON_INTERPRET is settled."""

import triton
import triton.language as tl


@triton.jit
def push(
    input,
    outputs,
    flags,
    peer_flags,
    start,
    count,
    RANK: tl.constexpr,
    RANKS: tl.constexpr,
    SCATTER: tl.constexpr,
    BLOCK: tl.constexpr,
    RELAX: tl.constexpr,
):
    """Store `count` elements at `start` of every rank's output, between two barriers.

    The first keeps the stores from an output that its rank is still reading. The second keeps the
    reader from an output that is not complete. Each program has two flags: how many arrivals it
    has been told of, and how many it has waited for. Both live in memory and only grow, so a
    graph can replay the kernel with the same arguments. `outputs` and `peer_flags` are tables of
    addresses. RELAX is called while spinning in the interpreter, and is None on a GPU.
    """
    program = tl.program_id(0)
    slot = 2 * program
    arrivals = flags + slot
    awaited = tl.load(arrivals + 1)
    for barrier in tl.static_range(2):
        if barrier == 1:
            for block in range(program * BLOCK, count, tl.num_programs(0) * BLOCK):
                places = block + tl.arange(0, BLOCK)
                inside = places < count
                for turn in tl.static_range(RANKS):
                    # Each rank starts at another peer, which spreads the load over the links.
                    if SCATTER or turn == 0:
                        chunk = input + count * ((RANK + turn) % RANKS) if SCATTER else input
                        values = tl.load(chunk + places, inside)
                    output = tl.load(outputs + (RANK + turn) % RANKS).to(input.dtype)
                    tl.store(tl.multiple_of(output, 16) + start + places, values, inside)
        tl.debug_barrier()  # one thread signals for all, so all must be done
        for peer in tl.static_range(RANKS):
            theirs = tl.load(peer_flags + peer).to(flags.dtype)
            tl.atomic_add(theirs + slot, 1, sem="release", scope="sys")
        awaited += RANKS
        while tl.atomic_add(arrivals, 0, sem="acquire", scope="sys") < awaited:
            if RELAX is not None:
                RELAX()
        tl.debug_barrier()
    tl.store(arrivals + 1, awaited)
