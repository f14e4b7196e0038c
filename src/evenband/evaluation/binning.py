"""The thesis's two ways to bin test rows: K-means on the inputs, and by interval width."""

import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.exceptions import ConvergenceWarning

from evenband.arrays import Floats, Ints
from evenband.core.randomness import derive_seed


@dataclass(frozen=True)
class Clusters:
    """One clustering of the rows for each k. `labels` has shape (len(ks), rows)."""

    ks: Ints
    labels: Ints


def cluster_rows(x: Floats, seed: int) -> Clusters:
    """Cluster the rows by K-means for several k, as in section 4.1 of the thesis.

    k is 2…10 on fewer than 1,000 rows, and otherwise 5, 10, …, 150.
    """
    cluster_counts = np.arange(2, 11) if len(x) < 1000 else np.arange(5, 151, 5)
    x = x.astype(np.float32)
    # k-means++ adds centres one at a time, so the first k of one draw seed every k.
    centres, _ = kmeans_plusplus(x, cluster_counts[-1], random_state=derive_seed(seed, "clusters"))
    with warnings.catch_warnings():
        # Repeated rows can leave fewer distinct clusters than k. Empty bins are ignored.
        warnings.simplefilter("ignore", ConvergenceWarning)
        labels = [KMeans(k, init=centres[:k], n_init=1).fit(x).labels_ for k in cluster_counts]
    return Clusters(cluster_counts, np.array(labels, dtype=np.int16))


def assign_width_bins(widths: Floats) -> Ints:
    """Return each row's bin, from the narrowest interval to the widest. Each has about 200 rows."""
    bin_count = int(np.clip(10 * round(len(widths) / 2000), 5, 80))
    ranks = np.argsort(np.argsort(widths, kind="stable"))
    return ranks * bin_count // len(widths)


def count_bin_rows(labels: Ints) -> Ints:
    """Count the rows in each bin that is not empty."""
    sizes = np.bincount(labels)
    return sizes[sizes > 0]


def compute_bin_means(labels: Ints, values: Floats) -> Floats:
    """Return the mean value in each bin that has rows."""
    sizes = np.bincount(labels)
    return np.bincount(labels, values)[sizes > 0] / sizes[sizes > 0]
