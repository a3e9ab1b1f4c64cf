"""PyTorch's distance and norm functions, with its signatures, result types and exception types."""

from nearfar.compat.torch.distances import (
    CosineSimilarity,
    PairwiseDistance,
    cdist,
    cosine_similarity,
    pairwise_distance,
    pdist,
)
from nearfar.compat.torch.normalization import normalize
from nearfar.compat.torch.norms import norm, vector_norm

__all__ = [
    "CosineSimilarity",
    "PairwiseDistance",
    "cdist",
    "cosine_similarity",
    "norm",
    "normalize",
    "pairwise_distance",
    "pdist",
    "vector_norm",
]
