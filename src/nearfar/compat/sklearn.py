"""scikit-learn's two neighbour-graph transformers, on nearfar's exact search.

Each extends its namesake and replaces the fit and the search, so the parameters and the conventions of the graph are
scikit-learn's own. `algorithm`, `leaf_size` and `n_jobs` are accepted and have no effect.
"""

import sys
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import get_config, neighbors
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from nearfar.engines.job import Array
from nearfar.frameworks import adoption, frames
from nearfar.metrics.catalogue import PLAIN
from nearfar.operators import search
from nearfar.operators.index import Index
from nearfar.operators.search_calls import Matches
from nearfar.operators.search_plans import neighbour_count

__all__ = ["KNeighborsTransformer", "RadiusNeighborsTransformer"]

_ALIASES = {"infinity": "chebyshev", "p": "minkowski"}
_MINKOWSKI_NAMES = {1: "manhattan", 2: "euclidean", np.inf: "chebyshev"}


class _Fitted:
    """What the two share: the checks of input, and an index of the fitted rows."""

    metric: str
    p: float | None
    metric_params: dict[str, Any] | None
    _validate_params: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.sparse = False
        return tags

    def _rows(self, X: Any, is_fit: bool = False) -> Array:
        adoption.check_dense(X, "X")
        checks = {"dtype": (np.float64, np.float32), "order": "C", "copy": is_fit}
        if frames.is_labelled(X):
            validate_data(self, X, reset=is_fit, skip_check_array=True)
            rows = check_array(adoption.adopt(X, "X"), estimator=self, input_name="X", **checks)
        else:
            rows = validate_data(self, X, reset=is_fit, **checks)
        if is_fit:
            self._labels = frames.labels_of(X, rows)
        else:  # scikit-learn compares only the names that are strings
            frames.check_labels(frames.labels_of(X, rows), self._labels, ("X", "the fitted data"))
        return rows

    def _effective_metric(self) -> tuple[str, dict[str, Any]]:
        metric = _ALIASES.get(self.metric, self.metric)
        params = {name: value for name, value in (self.metric_params or {}).items() if value is not None}
        if metric == "precomputed" or (metric in PLAIN and PLAIN[metric].metric.is_similarity):
            raise ValueError(f"metric must be a distance between rows of features, got {metric!r}")
        if metric != "minkowski":
            return metric, params
        p = params.setdefault("p", 2 if self.p is None else self.p)
        return (_MINKOWSKI_NAMES[p], {}) if len(params) == 1 and p in _MINKOWSKI_NAMES else (metric, params)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keep a copy of the rows of `X`, and prepare it for searches. `y` is ignored."""
        self._validate_params()
        metric, params = self._effective_metric()
        rows = self._rows(X, is_fit=True)
        frames.check_parameter_labels(params, (X,))
        self._index, self._fitted_rows = Index(rows, metric, **params), rows
        self.effective_metric_, self.effective_metric_params_ = metric, params
        self.n_samples_fit_ = self._n_features_out = len(rows)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_index")

    def __getstate__(self) -> dict[str, Any]:
        """The index holds the same rows again."""
        state: Any = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_index"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if "_fitted_rows" in state:
            self._index = Index(self._fitted_rows, self.effective_metric_, **self.effective_metric_params_)


def _with_any_name(transformer: Any) -> dict[str, Any]:
    """nearfar checks the name of a metric itself, and cannot compile a callable."""
    return {**transformer._parameter_constraints, "metric": [str]}


class KNeighborsTransformer(_Fitted, neighbors.KNeighborsTransformer):  # type: ignore[misc]
    """Turns rows into a sparse graph of their `n_neighbors` nearest fitted rows, as scikit-learn's class does.

    In `mode="distance"` each row gets one more, as a fitted row is its own nearest neighbour.
    """

    _parameter_constraints: ClassVar = _with_any_name(neighbors.KNeighborsTransformer)

    def kneighbors(self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True) -> Any:
        """The distances and indices of each row's neighbours, nearest first. Without `X`, those of the fitted rows."""
        check_is_fitted(self)
        k = neighbour_count(self.n_neighbors if n_neighbors is None else n_neighbors, "n_neighbors")
        queries = self._fitted_rows if X is None else self._rows(X)
        if k > (most := self.n_samples_fit_ - (X is None)):
            raise ValueError(
                f"n_neighbors must be at most {most} where the fit had n_samples = {self.n_samples_fit_}, got {k} "
                "(a transform in mode='distance' asks for one more than the parameter)"
            )
        if X is None:
            values, indices = search.knn(queries, None, self.effective_metric_, k=k, **self.effective_metric_params_)
        else:
            values, indices = self._index.knn(queries, k=k)
        return (values.astype(np.float64, copy=False), indices) if return_distance else indices


class RadiusNeighborsTransformer(_Fitted, neighbors.RadiusNeighborsTransformer):  # type: ignore[misc]
    """Turns rows into a sparse graph of the fitted rows within `radius` of them, as scikit-learn's class does."""

    _parameter_constraints: ClassVar = _with_any_name(neighbors.RadiusNeighborsTransformer)

    def _matches(self, X: Any, radius: Any) -> Matches:
        check_is_fitted(self)
        queries = self._fitted_rows if X is None else self._rows(X)
        radii = adoption.adopt(self.radius if radius is None else radius, "radius")
        if radii.shape not in ((), (len(queries),)):
            raise ValueError(f"radius must be one number, or one for each of {len(queries)} rows, got {radii.shape}")
        limits: dict[str, Any] = {"r": float(radii.max()), "max_matches": sys.maxsize}
        if X is None:
            found = search.radius(queries, None, self.effective_metric_, **limits, **self.effective_metric_params_)
        else:
            found = self._index.radius(queries, **limits)
        # A search of float32 rows rounds its radius, perhaps upwards.
        values = found.values.astype(np.float64, copy=False)
        is_within = values <= (np.repeat(radii, np.diff(found.offsets)) if radii.ndim else radii)
        if is_within.all():
            return Matches(values, found.indices, found.offsets)
        return Matches(values[is_within], found.indices[is_within], np.append(0, is_within.cumsum())[found.offsets])

    def radius_neighbors(
        self, X: Any = None, radius: Any = None, return_distance: bool = True, sort_results: bool = False
    ) -> Any:
        """An array of distances and one of indices for each row, nearest first whatever `sort_results` says."""
        values, indices, offsets = self._matches(X, radius)

        def by_row(entries: Array) -> Array:
            return np.fromiter(np.split(entries, offsets[1:-1]), object, len(offsets) - 1)

        return (by_row(values), by_row(indices)) if return_distance else by_row(indices)

    def radius_neighbors_graph(
        self, X: Any = None, radius: Any = None, mode: str = "connectivity", sort_results: bool = False
    ) -> Any:
        """`radius_neighbors` as a CSR matrix of distances or of ones."""
        if mode not in ("connectivity", "distance"):
            raise ValueError(f"mode must be 'connectivity' or 'distance', got {mode!r}")
        values, indices, offsets = self._matches(X, radius)
        graph = sparse.csr_array if get_config().get("sparse_interface") == "sparray" else sparse.csr_matrix
        data = values if mode == "distance" else np.ones_like(values)
        return graph((data, indices, offsets), shape=(len(offsets) - 1, self.n_samples_fit_))
