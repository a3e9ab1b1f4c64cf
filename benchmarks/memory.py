"""Peak memory of each order of derivative, for Euclidean cdist at 512 x 512 x 64: python -m benchmarks.memory."""

import torch
from torch.func import grad, jvp

import nearfar as nf
from benchmarks.harness import peak_bytes, print_table

x, y, direction = torch.randn(3, 512, 64, generator=torch.Generator().manual_seed(0))


class Distances(torch.nn.Module):
    def forward(self, x, y):
        return nf.cdist(x, y)


def total(x):
    return nf.cdist(x, y).sum()


def backward(function, orders):
    leaf = x.clone().requires_grad_()
    out = function(leaf)
    for left in reversed(range(orders)):
        out = (torch.autograd.grad(out, leaf, create_graph=left > 0)[0] * direction).sum()


def on_the_portable_engine():
    with nf.engine("portable"):
        backward(total, 1)


if __name__ == "__main__":
    exported = torch.export.export(Distances(), (x, y)).module()
    calls = {
        "Value and gradient": lambda: backward(total, 1),
        "The same on the portable engine": on_the_portable_engine,
        "`jvp`": lambda: jvp(total, (x,), (direction,)),
        "Double backward": lambda: backward(total, 2),
        "`jvp` of `grad`": lambda: jvp(grad(total), (x,), (direction,)),
        "Backward of `jvp`": lambda: backward(lambda leaf: jvp(total, (leaf,), (direction,))[1], 1),
        "Third derivative, by backward": lambda: backward(total, 3),
        "Exported program": lambda: exported(x, y),
    }
    for call in calls.values():
        call()
    print_table(("Work", "Measured"), ((name, f"{peak_bytes(call) / 2**20:.0f} MiB") for name, call in calls.items()))
