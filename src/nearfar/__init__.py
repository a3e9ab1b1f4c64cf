"""Accurate, differentiable and fast distances, similarities and norms."""

from nearfar.engines.choice import engine
from nearfar.operators import schema_native  # noqa: F401  Gives the operators their schemas.
from nearfar.operators.all_pairs import cdist, pdist
from nearfar.operators.paired import cosine_similarity, paired, vector_norm
from nearfar.operators.schema import Spec, schema

__all__ = ["Spec", "cdist", "cosine_similarity", "engine", "paired", "pdist", "schema", "vector_norm"]
