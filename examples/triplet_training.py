"""Metric learning on scikit-learn's digits, before and after changing one import: the same losses, less time."""

import time
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import nearfar.compat.torch

STEPS, BATCH, MARGIN = 200, 512, 0.5
BEFORE = SimpleNamespace(cdist=torch.cdist, normalize=F.normalize)  # from torch import cdist, ...
AFTER = nearfar.compat.torch  # from nearfar.compat.torch import cdist, normalize

digits = load_digits()
images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)


def train(library, p, steps):
    """A triplet loss: each image's mean distance to its own digit, against its distance to each other image."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 64))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses, start = [], time.perf_counter()
    for _ in range(steps):
        batch = torch.randperm(len(images))[:BATCH]
        is_same = (labels[batch, None] == labels[batch]).float()
        embeddings = library.normalize(model(images[batch]))
        distances = library.cdist(embeddings, embeddings, p)
        to_same = (distances * is_same).sum(1, keepdim=True) / (is_same.sum(1, keepdim=True) - 1)
        loss = (F.relu(to_same + MARGIN - distances) * (1 - is_same)).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses), time.perf_counter() - start


for p in (2, 1):
    print(f"p = {p}: {STEPS} steps on batches of {BATCH}; the loss at every {STEPS // 5}th step, and the time")
    curves = []
    for name, library in (("PyTorch", BEFORE), ("nearfar", AFTER)):
        train(library, p, 3)  # the first call compiles, or loads from disk
        losses, seconds = train(library, p, STEPS)
        curves.append(losses)
        print(f"  {name}", *(f"{loss:.5f}" for loss in losses[:: STEPS // 5]), f"{seconds:6.2f} s", sep="  ")
    print(f"  The curves differ by at most {(curves[0] - curves[1]).abs().max():.0e}.\n")
