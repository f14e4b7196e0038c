"""Measures boxes for several targets, and the false alarms and power of `detect_shift`."""

import numpy as np
import pandas as pd
from scipy.stats import mannwhitneyu, multivariate_normal
from sklearn.linear_model import Ridge

from evenband import IntervalRegressor

BOX_SEEDS, SHIFT_SEEDS = range(5), range(100)
COLUMNS = list("abcdefgh")
_CORRELATED = np.eye(8)
_CORRELATED[0, 1] = _CORRELATED[1, 0] = 0.68
POPULATION = multivariate_normal(np.zeros(8))
BATCHES = {
    "no shift": POPULATION,
    "one mean": multivariate_normal(0.74 * np.eye(8)[0]),
    "all means": multivariate_normal(np.full(8, 0.262)),
    "one correlation": multivariate_normal(np.zeros(8), _CORRELATED),
}


def measure_box(seed):
    """Return the joint coverage and the width over Bonferroni's. Errors correlate at 0.8."""
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (8000, 3))
    noise = 0.8**0.5 * rng.normal(size=(8000, 1)) + 0.2**0.5 * rng.normal(size=(8000, 3))
    Y = (np.sin(3 * X) + np.exp(X[:, :1]) * noise / 3) * [1, 10, 100]
    model = IntervalRegressor(random_state=seed).fit(X[:3000], Y[:3000])
    lower, upper = model.predict_interval(X[3000:]).to_numpy().reshape(-1, 3, 2).transpose(2, 0, 1)
    bonferroni = [np.diff(e.predict_interval(X[3000:], 0.1 / 3)).mean() for e in model.estimators_]
    coverage = ((lower <= Y[3000:]) & (Y[3000:] <= upper)).all(axis=1).mean()
    return coverage, np.mean((upper - lower).mean(axis=0) / bonferroni)


def measure_alarms(seed):
    """Return whether each kind of batch, of 1,000 rows, raises an alarm."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(POPULATION.rvs(2000, rng), columns=COLUMNS)
    model = IntervalRegressor("split", estimator=Ridge()).fit(X, X["a"] + rng.normal(size=2000))
    batches = (pd.DataFrame(batch.rvs(1000, rng), columns=COLUMNS) for batch in BATCHES.values())
    return [model.detect_shift(batch).is_shifted for batch in batches]


def compute_best_auc(batch):
    """Return the AUC of the likelihood ratio, which no classifier exceeds."""
    rng = np.random.default_rng(0)
    samples = batch.rvs(20_000, rng), POPULATION.rvs(20_000, rng)
    return mannwhitneyu(*(batch.logpdf(x) - POPULATION.logpdf(x) for x in samples))[0] / 20_000**2


if __name__ == "__main__":
    coverage, width_ratio = np.mean([measure_box(seed) for seed in BOX_SEEDS], axis=0)
    print(f"Box: joint coverage {coverage:.1%}, width over Bonferroni's {width_ratio:.3f}")
    rates = np.mean([measure_alarms(seed) for seed in SHIFT_SEEDS], axis=0)
    for (name, batch), rate in zip(BATCHES.items(), rates, strict=True):
        print(f"{name}: best AUC {compute_best_auc(batch):.2f}, alarms {rate:.0%}")
