"""Functions to try `gemmgate bench --impl examples/my_gemm.py:FUNCTION` on.

Each takes `a` [m, k] and `b` [k, n], or batches of them, and returns their product.
"""

import torch


def whole(a, b):
    return a @ b


def by_strips(a, b):
    """Right, but slower: it reads all of `b` again for every four rows."""
    return torch.cat([strip @ b for strip in a.split(4, dim=-2)], dim=-2)


def forgets_the_tail(a, b):
    """Wrong whenever k is not a multiple of 64."""
    k = a.shape[-1] // 64 * 64
    return a[..., :k] @ b[..., :k, :]
