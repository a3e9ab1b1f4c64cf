"""Accurate, differentiable and fast distances, similarities and norms."""

from nearfar.frameworks.dispatch import engine
from nearfar.operators import schema_logsumexp, schema_native, schema_search  # noqa: F401  Give the operators their schemas.
from nearfar.operators.all_pairs import cdist, pdist
from nearfar.operators.index import Index
from nearfar.operators.logsumexp import logsumexp
from nearfar.operators.paired import cosine_similarity, paired, vector_norm
from nearfar.operators.schema import Spec, schema
from nearfar.operators.search import chamfer, knn, radius

__all__ = [
    "Index",
    "Spec",
    "cdist",
    "chamfer",
    "cosine_similarity",
    "engine",
    "knn",
    "logsumexp",
    "paired",
    "pdist",
    "radius",
    "schema",
    "vector_norm",
]
