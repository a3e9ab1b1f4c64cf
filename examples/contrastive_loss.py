"""Learn an embedding of scikit-learn's digits without their labels, by a contrastive loss with a learnt temperature.

python examples/contrastive_loss.py [steps]
"""

import sys

import torch
from sklearn.datasets import load_digits

import nearfar as nf

BATCH = 512


def contrastive_loss(first, second, scale):
    """Row i of each side should pick out row i of the other. No matrix of logits is made."""
    matched = scale * nf.cosine_similarity(first, second)
    rows = nf.logsumexp(first, second, "cosine_similarity", scale=scale)
    columns = nf.logsumexp(second, first, "cosine_similarity", scale=scale)
    return ((rows + columns) / 2 - matched).mean()


def damaged(images):
    return images * (torch.rand_like(images) > 0.3) + 0.2 * torch.randn_like(images)


@torch.no_grad()
def accuracy(model, images, labels):
    """How often a damaged image's nearest neighbour among the others shows the same digit."""
    nearest = nf.knn(model(damaged(images)), metric="cosine", k=1).indices[:, 0]
    return (labels[nearest] == labels).float().mean().item()


def main(steps=400):
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.data / 16, dtype=torch.float32), torch.tensor(digits.target)
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 32))
    log_scale = torch.tensor(1.0, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), log_scale], lr=0.005)
    accuracies = []
    for step in range(steps + 1):
        batch = images[torch.randperm(len(images))[:BATCH]]
        loss = contrastive_loss(model(damaged(batch)), model(damaged(batch)), log_scale.exp())
        if step % max(steps // 4, 1) == 0:
            accuracies.append(accuracy(model, images, labels))
            print(f"step {step:3}: loss {loss:.3f}, temperature {(-log_scale).exp():.3f}, 1-NN {accuracies[-1]:.0%}")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return accuracies


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
