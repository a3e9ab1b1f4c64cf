"""Accurate, differentiable and fast distances, similarities and norms."""

from nearfar.engines.choice import engine
from nearfar.operators.all_pairs import cdist, pdist
from nearfar.operators.paired import cosine_similarity, paired, vector_norm

__all__ = ["cdist", "cosine_similarity", "engine", "paired", "pdist", "vector_norm"]
