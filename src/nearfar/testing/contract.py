"""The contract's accuracy, as assertions. Its figures are stated here afresh, so that no engine can move them."""

from dataclasses import dataclass

import numpy as np

from nearfar.testing.dtypes import LIMITS, Floats

VALUE_TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
GRADIENT_TOLERANCE = {"float32": 1e-4, "float64": 1e-10}


def _overflows(exact: Floats, dtype: str) -> Floats:
    return np.asarray(np.abs(exact) / (1 + LIMITS[dtype].rounding / 2) > LIMITS[dtype].most)


def _shares(actual: Floats, exact: Floats, rounding: Floats, allowed: Floats, dtype: str) -> Floats:
    """Each error beyond `rounding`, over what is allowed. An infinity stands for any number that overflows."""
    overflowed = np.copysign(np.maximum(exact * np.sign(actual), LIMITS[dtype].most), actual)
    excess = np.maximum(np.abs(np.where(np.isinf(actual), overflowed, actual) - exact) - rounding, 0.0)
    return np.where(np.isfinite(exact), np.where(excess == 0, 0.0, excess / allowed), np.nan)


def _underflow(exact: Floats, error_scale: Floats, working: str, dtype: str) -> Floats:
    """Subnormals of the working type may be flushed; those of a narrower type are rounded."""
    exact = np.where((exact == 0) & (error_scale < LIMITS[working].least), error_scale, exact)  # terms that cancel
    flushed = np.where((exact != 0) & (np.abs(exact) < LIMITS[working].least), LIMITS[working].least, 0.0)
    return flushed + np.where(exact != 0, LIMITS[dtype].least * LIMITS[dtype].rounding, 0.0)


def _first(is_wrong: Floats) -> tuple[int, ...]:
    return tuple(int(index) for index in np.argwhere(is_wrong)[0])


@dataclass(frozen=True)
class ExpectedValues:
    exact: Floats
    error_scale: Floats

    @np.errstate(all="ignore")
    def check(self, actual: Floats, working: str, dtype: str | None = None) -> float:
        """Assert that a result computed in `working` and returned as `dtype` meets the contract.

        Returns the worst error, less what its type's rounding and range excuse, as a share of the tolerance.
        """
        assert actual.shape == self.exact.shape, f"result has shape {actual.shape}, expected {self.exact.shape}"
        dtype = dtype or working
        exact, rounding = self.exact, _underflow(self.exact, self.error_scale, working, dtype)
        if dtype != working:
            rounding = rounding + LIMITS[dtype].rounding * np.abs(exact)
        allowed = VALUE_TOLERANCE[working] * self.error_scale
        shares = _shares(actual, exact, rounding, allowed, dtype)
        is_wrong = ~((shares <= 1) | (actual == exact) | (np.isnan(actual) & np.isnan(exact)))
        if is_wrong.any():
            at = _first(is_wrong)
            raise AssertionError(
                f"{is_wrong.sum()} of {is_wrong.size} values break the contract; at {at} got {actual[at]!r}, "
                f"expected {exact[at]!r} within {(allowed + rounding)[at]:.3g}"
            )
        return float(np.max(shares, initial=0.0, where=np.isfinite(shares)))


@dataclass(frozen=True)
class ExpectedGradient:
    """One input's gradient. All three arrays have that input's shape."""

    exact: Floats
    error_scale: Floats  # the summed sizes of the terms of the element's row
    row: Floats  # a whole number that the elements of one row share

    def _row_sums(self, values: Floats) -> Floats:
        return np.bincount(self.row.ravel(), values.ravel().astype(np.float64))[self.row]

    @np.errstate(all="ignore")
    def check(self, actual: Floats, working: str, dtype: str | None = None) -> float:
        """Assert that each row meets the contract, or is not finite where the direct formula's is not.

        Returns the worst row's error as a share of the tolerance.
        """
        assert actual.shape == self.exact.shape, f"gradient has shape {actual.shape}, expected {self.exact.shape}"
        dtype = dtype or working
        exact = self.exact
        rounding = LIMITS[dtype].rounding * np.abs(exact) + _underflow(exact, self.error_scale, working, dtype)
        shares = _shares(actual, exact, rounding, GRADIENT_TOLERANCE[working] * self.error_scale, dtype)
        share = np.sqrt(self._row_sums(shares**2))
        is_spoilt = self._row_sums(~np.isfinite(exact) | _overflows(exact, dtype)) > 0
        is_wrong = ~((share <= 1) | (is_spoilt & (self._row_sums(~np.isfinite(actual)) > 0)))
        if is_wrong.any():
            at = _first(is_wrong)
            row = self.row == self.row[at]
            raise AssertionError(
                f"{len(np.unique(self.row[is_wrong]))} gradient rows break the contract; the one at {at} is off by "
                f"{share[at]:.3g} times its allowance: got {actual[row][:8]}, expected {exact[row][:8]}"
            )
        return float(np.max(share, initial=0.0, where=~is_spoilt))


@dataclass(frozen=True)
class Expected:
    values: ExpectedValues
    upstream: Floats  # the gradient of the result that `gradients` follow from
    gradients: tuple[ExpectedGradient, ...]
