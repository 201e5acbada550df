"""Small synthetic traces, written out call by call so that a test knows the right answers."""

import json
import math
import random

H100 = {"id": 0, "name": "NVIDIA H100 80GB HBM3"}
MI300X = {"id": 0, "name": "AMD Instinct MI300X"}


def shapes(m, n, k, dtype="c10::BFloat16"):
    return {
        "Input Dims": [[m, k], [k, n]],
        "Input Strides": [[k, 1], [1, k]],
        "Input type": [dtype, dtype],
    }


class Trace:
    """Times are microseconds. The host and the GPU each have a cursor that calls move on."""

    def __init__(self, rank=None, world_size=None, device=H100, **metadata):
        self.events, self.metadata = [], {"schemaVersion": 1, **metadata}
        self.metadata["deviceProperties"] = [device]
        if rank is not None:
            self.metadata["distributedInfo"] = {"rank": rank, "world_size": world_size}
        self.host = self.gpu = 1_000_000.0
        self._ids = 0

    def event(self, cat, name, ts, dur, args=None, pid=1, tid=1):
        times = {"ts": round(ts, 3), "dur": round(dur, 3)}
        event = {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, **times}
        self.events.append({**event, "args": args or {}})
        return self.events[-1]

    def step(self, number):
        self.host += 1
        self.event("user_annotation", f"ProfilerStep#{number}", self.host - 0.5, 0.25)

    def kernel(
        self, name, dur, *, at=None, stream=7, cat="kernel", launch="cudaLaunchKernel", args=None
    ):
        self._ids += 1
        self.host += 0.25
        ids = {"correlation": self._ids}
        if launch:
            self.event("cuda_runtime", launch, self.host, 0.1, ids)
        start = self.gpu + 1 if at is None else at
        self.gpu = max(self.gpu, start + dur)
        return self.event(cat, name, start, dur, {**ids, **(args or {})}, pid=0, tid=stream)

    def op(self, name, kernel, dur, args=None, **more):
        self.host += 1
        self.event("cpu_op", name, self.host, 0.75, args)
        return self.kernel(kernel, dur, **more)

    def mm(self, m, n, k, dur, kernel="nvjet_tst_128x128_TNT", op="aten::mm", **more):
        return self.op(op, kernel, dur, shapes(m, n, k), **more)

    def all_reduce(self, start, end, elements=1024, size=2, **more):
        args = {"Collective name": "allreduce", "In msg nelems": elements, "dtype": "Float"}
        args |= {"Out msg nelems": elements, "Group size": size, "Process Group Name": "0", **more}
        return self.kernel("ncclDevKernel_Generic", end - start, at=start, stream=20, args=args)

    def document(self):
        return {**self.metadata, "traceEvents": self.events}

    def write(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(self.document(), indent=1))
        return path


def model(
    *, seed=0, slow=None, steps=4, layers=5, kernels=None, extra=None, trace=None, noise=0.002
):
    """Four GEMMs, with n from 1 to 4, and a softmax. `slow` maps n, or "softmax", to a factor."""
    rng, trace, slow = random.Random(seed), trace or Trace(), slow or {}

    def timed(key, base):
        return base * slow.get(key, 1) * math.exp(rng.gauss(0, noise))

    for step in range(steps or 1):
        if steps:
            trace.step(step)
        for layer in range(layers):
            for n in (1, 2, 3, 4):
                name = (kernels or {}).get(n, f"nvjet_tst_{n}_TNT")
                trace.mm(4096, n, 4096, timed(n, 100 * n), name)
            trace.op(
                "aten::softmax", (kernels or {}).get("softmax", "softmax"), timed("softmax", 80)
            )
            if extra:
                extra(trace, step, layer)
    return trace
