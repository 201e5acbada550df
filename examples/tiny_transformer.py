"""Trains a small transformer for a few steps on random tokens: a program to profile and tune.

python tiny_transformer.py --dtype bfloat16
python tiny_transformer.py --dtype bfloat16 --tuning results.csv --mode apply
"""

import argparse
import contextlib
import time

import torch
from torch import nn

VOCABULARY = 512


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        batch, length, width = x.shape
        heads = self.qkv(self.norm1(x)).view(batch, length, 3, self.heads, -1)
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        future = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = (q @ k.transpose(-2, -1)) * q.shape[-1] ** -0.5
        mixed = scores.masked_fill(future, -torch.inf).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def make_model(width=256, layers=2):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(VOCABULARY, width),
        *(Block(width, heads=4) for _ in range(layers)),
        nn.LayerNorm(width),
        nn.Linear(width, VOCABULARY, bias=False),
    )


def make_tokens(batch=4, length=128):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(VOCABULARY, (batch, length + 1), generator=generator)


def forward_and_backward(model, tokens):
    model.zero_grad()
    logits = model(tokens[:, :-1])
    loss = nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
    loss.backward()
    return logits.detach(), loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--tuning", metavar="FILE", help="run inside gemmgate.tuning(FILE)")
    parser.add_argument("--mode", default="tune", choices=["tune", "apply", "record"])
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = make_model(options.width).to(device, getattr(torch, options.dtype))
    tokens = make_tokens(length=options.length).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    block = contextlib.nullcontext()
    if options.tuning:
        import gemmgate

        block = gemmgate.tuning(options.tuning, options.mode)
    with block:
        for step in range(options.steps):
            start = time.perf_counter()
            _, loss = forward_and_backward(model, tokens)
            optimizer.step()
            print(f"step {step}: loss {loss:.3f}, {(time.perf_counter() - start) * 1000:.1f} ms")


if __name__ == "__main__":
    main()
