"""Metrics of conditional coverage, and their noise floors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import binom
from sklearn.ensemble import HistGradientBoostingRegressor

from evenband.arrays import Bools, Floats, Ints
from evenband.core.randomness import create_generator
from evenband.evaluation.binning import Clusters, count_bin_rows
from evenband.evaluation.metrics import compute_binned_coverage
from evenband.evaluation.slabs import compute_worst_slab

BINNED_METRICS = ["mad", "mad_floor", "worst_bin", "worst_bin_floor"]
_FOLD_COUNT = 5


@dataclass(frozen=True)
class Bins:
    """The rows' clusters, with their noise floors for each k. All methods share them."""

    clusters: Clusters
    mad_floor: Floats
    worst_bin_floor: Floats


def compute_floors(clusters: Clusters, alpha: float) -> Bins:
    """Return the clusters with each metric's expectation under exact conditional coverage."""
    sizes = [count_bin_rows(labels) for labels in clusters.labels]
    return Bins(
        clusters,
        np.array([compute_mad_floor(each, 1 - alpha) for each in sizes]),
        np.array([compute_worst_bin_floor(each, 1 - alpha) for each in sizes]),
    )


def measure_evenness(
    x: Floats, hits: Bools, bins: Bins, alpha: float, seed: int
) -> tuple[dict[str, float], pd.DataFrame]:
    """Return each metric in percent, and the `BINNED_METRICS` ones for each number of clusters."""
    binned = [compute_binned_coverage(labels, hits, 1 - alpha) for labels in bins.clusters.labels]
    mad, worst_bin = np.transpose(binned)
    columns = np.column_stack([mad, bins.mad_floor, worst_bin, bins.worst_bin_floor])
    by_k = 100 * pd.DataFrame(columns, columns=BINNED_METRICS)
    ert, under_ert = compute_excess_risk(x, hits, 1 - alpha, seed)
    unbinned = {"worst_slab": compute_worst_slab(x, hits, seed), "ert": ert, "under_ert": under_ert}
    metrics = {name: float(by_k[name].mean()) for name in BINNED_METRICS}
    metrics |= {name: 100 * value for name, value in unbinned.items()}
    return metrics, by_k.assign(k=bins.clusters.ks)


def compute_mad_floor(sizes: Ints, target: float) -> float:
    """Return the mean over bins of E|Binomial(n, t)/n − t|, by de Moivre's formula."""
    above = np.floor(sizes * target) + 1
    return float(np.mean(2 * above * (1 - target) * binom.pmf(above, sizes, target) / sizes))


def compute_worst_bin_floor(sizes: Ints, target: float) -> float:
    """Return E[min over bins of Binomial(n, t)/n], by integrating P(every bin exceeds u)."""
    n = np.repeat(sizes, sizes)
    count = np.concatenate([np.arange(size) for size in sizes])
    # At u = count / n, that bin's P(coverage > u) falls from sf(count − 1) to sf(count).
    survival = np.log(binom.sf(count, n, target).clip(1e-300))
    log_decrements = survival - np.where(count > 0, np.roll(survival, 1), 0)
    order = np.argsort(count / n)
    all_exceed = np.exp(log_decrements[order].cumsum())
    steps = np.diff((count / n)[order], append=1)
    return float(all_exceed @ steps)


def compute_excess_risk(x: Floats, hits: Bools, target: float, seed: int) -> tuple[float, float]:
    """Return `ert` and `under_ert`: how well a model can predict the misses.

    They are mean[sign(h − t)(Z − t)] and mean[1(h < t)(t − Z)], where t is the target, Z says
    whether a row is covered, and h is a boosted model of Z fitted on the other folds. In
    expectation they are lower bounds on the mean error of conditional coverage, and on its mean
    shortfall.
    """
    folds = create_generator(seed, "ert").permutation(len(x)) % _FOLD_COUNT
    z, h = hits.astype(float), np.empty(len(x))
    model = HistGradientBoostingRegressor(
        learning_rate=0.2,
        max_iter=25,
        max_leaf_nodes=12,
        min_samples_leaf=30,
        max_bins=63,
        early_stopping=False,
        random_state=0,
    )
    for fold in range(_FOLD_COUNT):
        is_holdout = folds == fold
        h[is_holdout] = model.fit(x[~is_holdout], z[~is_holdout]).predict(x[is_holdout])
    excess = z - target
    ert = np.mean(np.sign(h - target) * excess)
    under_ert = np.mean((h < target) * -excess)
    return float(ert), float(under_ert)
