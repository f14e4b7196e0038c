import numpy as np
import pytest

from evenband.conformal.rank import compute_rank
from evenband.conformal.ridge import ConformalRidge

GRID = np.linspace(-300, 300, 30001)


def find_conforming_by_refitting(x, y, new, alpha, penalty):
    """Return a mask of the conforming grid values, from one ridge fit for each."""
    design = np.column_stack([np.vstack([x, new]), np.ones(len(x) + 1)])
    targets = np.vstack([np.tile(y[:, None], len(GRID)), GRID])
    gram = design.T @ design + np.diag([penalty] * x.shape[1] + [0])
    residuals = np.abs(targets - design @ np.linalg.solve(gram, design.T @ targets))
    return (residuals[:-1] < residuals[-1]).sum(axis=0) < compute_rank(len(y), alpha)


@pytest.mark.slow
def test_the_hull_equals_refitting_on_a_grid(rng):
    shapes = set()
    for trial in range(240):
        x, alpha = rng.standard_t(2, size=(11, 2)), (0.1, 0.25, 0.5)[trial % 3]
        y, new = x.sum(axis=1) + rng.standard_normal(11), rng.standard_t(2, size=(1, 2)) * 6
        is_conforming = find_conforming_by_refitting(x, y, new, alpha, 0.3)
        bounds = np.ravel(ConformalRidge.fit(x, y, 0.3).interval(new, alpha))
        for bound, end in zip(bounds, GRID[is_conforming][[0, -1]], strict=True):
            # A part of the set that is outside the grid cannot be compared.
            if abs(bound) < GRID[-1] or abs(end) == GRID[-1]:
                assert bound.clip(GRID[0], GRID[-1]) == pytest.approx(end, abs=0.021)
        pieces = np.count_nonzero(np.diff(is_conforming.astype(int), prepend=0) == 1)
        shapes.add((pieces > 1, bool(np.isinf(bounds).any())))
    assert {(False, False), (True, False), (True, True)} <= shapes


def test_rare_labels_have_typical_widths_and_exact_coverage(rng):
    x = np.column_stack([rng.normal(size=40), np.zeros((40, 2))])
    x[0, 1] = x[1, 2] = x[2, 2] = 30
    y, covered_count, widths = x[:, 0] + rng.normal(size=40), 0, []
    for i in range(40):
        model = ConformalRidge.fit(np.delete(x, i, axis=0), np.delete(y, i), 0.01)
        (lower,), (upper,) = model.interval(x[i : i + 1], 0.1)
        covered_count, widths = covered_count + (lower <= y[i] <= upper), [*widths, upper - lower]
    assert covered_count == compute_rank(39, 0.1) and widths[0] < 1.5 * np.median(widths)
