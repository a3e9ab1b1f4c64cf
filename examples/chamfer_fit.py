"""Fit a cloud of points to a trefoil knot by gradient descent on the Chamfer distance.

pip install -r requirements/examples.txt
python examples/chamfer_fit.py [picture.png]
"""

import sys

import torch
from matplotlib import pyplot

import nearfar as nf

SHOWN_STEPS = (0, 15, 40, 300)


def trefoil(count):
    angle = 2 * torch.pi * torch.rand(count)
    x, y = angle.sin() + 2 * (2 * angle).sin(), angle.cos() - 2 * (2 * angle).cos()
    return torch.stack([x, y, -(3 * angle).sin()], 1) + 0.08 * torch.randn(count, 3)


def main(picture="chamfer_fit.png"):
    torch.manual_seed(0)
    target = trefoil(5000)
    points = (2 * torch.randn(2000, 3)).requires_grad_()
    optimizer = torch.optim.Adam([points], lr=0.03)
    figure, panels = pyplot.subplots(1, len(SHOWN_STEPS), figsize=(8, 2.3), layout="constrained")

    for step in range(SHOWN_STEPS[-1] + 1):
        loss = nf.chamfer(points, target)
        if step in SHOWN_STEPS:
            print(title := f"step {step}: loss {loss.item():.4f}")
            panel = panels[SHOWN_STEPS.index(step)]
            for cloud, colour in ((target, "#d5dae2"), (points.detach(), "#d1495b")):
                panel.scatter(cloud[:, 0], cloud[:, 1], s=1, c=colour, linewidths=0)
            panel.set(xlim=(-3.4, 3.4), ylim=(-3.6, 3.2), aspect="equal", xticks=[], yticks=[])
            panel.set_title(title, fontsize=10)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
