import numpy as np
import pytest

from evenband.core.outliers import compute_feature_limits, replace_outliers
from evenband.training.scaling import Scaling

OUTLIER_FREE_TARGETS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "lognormal": lambda rng, n: rng.lognormal(0, 2, n),
    "rare claims": lambda rng, n: rng.lognormal(8, 1.5, n) * (rng.random(n) < 0.01),
    "one large shop": lambda rng, n: rng.normal(100, 5, n) * np.where(np.arange(n) % 25, 1, 500),
    "constant": lambda rng, n: np.ones(n),
}


@pytest.mark.parametrize("kind", OUTLIER_FREE_TARGETS)
@pytest.mark.parametrize("rows", [600, 20_000])
def test_targets_without_outliers_are_unchanged(kind, rows, rng):
    y = OUTLIER_FREE_TARGETS[kind](rng, rows)
    assert replace_outliers(y) is y
    assert compute_feature_limits(y) is None


@pytest.mark.parametrize("outliers", [[1e20], [9.97e36], [-9999], [1e9, -1e30], [1e20] * 25])
def test_target_outliers_do_not_change_the_scaling(outliers, rng):
    x, y = rng.normal(size=(600, 1)), rng.normal(size=600)
    baseline, actual = Scaling.fit(x, y), Scaling.fit(x, np.r_[outliers, y[len(outliers) :]])
    assert actual.y_scale == pytest.approx(baseline.y_scale, rel=0.06)
    assert actual.y_centre == pytest.approx(baseline.y_centre, abs=0.03)
