"""Finds a cycle in a context that the calendar does not have, such as a shift rota."""

import numpy as np

from evenband.arrays import Floats, Ints
from evenband.core.compiling import fast_kernel

_MIN_CYCLE_LENGTH, _MAX_CYCLE_LENGTH = 3, 60
# The number of latest periods on which lags are compared.
_WINDOW_LENGTH = 48
# The shortest lag is preferred to its multiples if its error is within this factor of the best.
_MULTIPLE_TOLERANCE = 1.4
# A cycle counts fully, or not at all, if its error is this share of the error without it.
_FULL_ERROR_RATIO, _ZERO_ERROR_RATIO = 0.3, 0.55


def find_cycles(contexts: Floats, season_length: int) -> tuple[Ints, Floats, Floats]:
    """Return each context's best lag, its mean absolute error, and a confidence from 0 to 1.

    The lag must beat half of itself, which a random walk's never does, and the calendar's season.
    """
    errors = _compute_lag_errors(contexts, max(_MAX_CYCLE_LENGTH, season_length))
    lags = np.arange(errors.shape[1])
    is_seasonal = (lags % season_length == 0) & (season_length > 1)
    is_candidate = (lags >= _MIN_CYCLE_LENGTH) & (lags <= _MAX_CYCLE_LENGTH) & ~is_seasonal
    candidates = np.where(is_candidate, errors, np.inf)
    is_near_best = candidates <= _MULTIPLE_TOLERANCE * candidates.min(axis=1, keepdims=True)
    rows, best = np.arange(len(contexts)), is_near_best.argmax(axis=1).clip(1)
    references = errors[rows, best // 2]
    if season_length > 1:
        references = np.minimum(references, errors[:, season_length])
    is_comparable = np.isfinite(errors[rows, best]) & np.isfinite(references) & (references > 0)
    best_errors = np.where(is_comparable, errors[rows, best], 0)
    ratios = np.where(is_comparable, best_errors / np.where(is_comparable, references, 1), 1)
    return best, best_errors, np.interp(ratios, [_FULL_ERROR_RATIO, _ZERO_ERROR_RATIO], [1, 0])


@fast_kernel
def _compute_lag_errors(contexts: Floats, max_lag: int) -> Floats:
    """Return the mean absolute difference at each lag, or infinity where too few pairs exist."""
    errors, length = np.full((len(contexts), max_lag + 1), np.inf), contexts.shape[1]
    for row in range(len(contexts)):
        first = 0
        while first < length and np.isnan(contexts[row, first]):
            first += 1
        for lag in range(1, min(max_lag, length - first - _WINDOW_LENGTH) + 1):
            latest = contexts[row, length - _WINDOW_LENGTH :]
            lagged = contexts[row, length - _WINDOW_LENGTH - lag :]
            total, count = 0.0, 0
            for t in range(_WINDOW_LENGTH):
                difference = abs(latest[t] - lagged[t])
                total += 0.0 if np.isnan(difference) else difference
                count += 0 if np.isnan(difference) else 1
            if 4 * count >= 3 * _WINDOW_LENGTH:
                errors[row, lag] = total / count
    return errors
