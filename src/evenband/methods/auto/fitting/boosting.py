"""Gradient boosting, with LightGBM."""

import re
import sys
from threading import current_thread, main_thread

import lightgbm
import numpy as np

from evenband.arrays import Floats
from evenband.core.parallel import get_thread_count, map_in_threads
from evenband.core.randomness import derive_seed
from evenband.methods.auto.fitting.folds import Folds
from evenband.methods.auto.learners import BoostedTrees
from evenband.methods.auto.trees import Tree, TreeEnsemble

# The maximum rounds and the early stopping rounds, each multiplied by the learning rate.
_MAX_SCALED_ROUNDS, _EARLY_STOPPING_SCALED_ROUNDS = 36.0, 1.5
_ROUND_BATCH_SIZE = 8


def fit_boosted(
    x: Floats, z: Floats, folds: Folds, leaf_count: int, min_leaf_rows: int
) -> tuple[BoostedTrees, Floats, Floats]:
    """Return the learner, its holdout predictions, and each feature's fraction of the gain.

    All folds stop at the same round, so that none is tuned to its holdout rows.
    """
    learning_rate = _choose_learning_rate(len(z))
    # Parallelise over folds: LightGBM's threads are slow under CPU contention, and on macOS can
    # crash once torch is imported.
    use_threads = len(folds) == 1 and not (sys.platform == "darwin" and "torch" in sys.modules)
    parameters = {
        "objective": "l2",
        "learning_rate": learning_rate,
        "num_leaves": leaf_count,
        "min_data_in_leaf": min_leaf_rows,
        "feature_fraction": 0.6,
        "feature_fraction_bynode": 0.7,
        "lambda_l2": 5.0,
        "max_bin": 127,
        "seed": derive_seed(folds.seed, "boosting") >> 1,
        "deterministic": True,
        "force_col_wise": True,
        "feature_pre_filter": False,
        "num_threads": get_thread_count() if use_threads else 1,
        "verbose": -1,
    }
    weights = folds.weights if folds.is_weighted else None
    dataset, boosters = lightgbm.Dataset(x, z, weight=weights, params=parameters).construct(), []
    for fold, (train_indices, holdout_indices) in enumerate(
        zip(folds.kept, folds.held, strict=True)
    ):
        fold_parameters = parameters | {"seed": derive_seed(folds.seed, f"boosting {fold}") >> 1}
        booster = lightgbm.Booster(
            fold_parameters, dataset.subset(np.unique(train_indices).tolist())
        )
        boosters.append(
            booster.add_valid(dataset.subset(np.sort(holdout_indices).tolist()), "holdout")
        )

    losses: list[float] = []
    while len(losses) * _ROUND_BATCH_SIZE * learning_rate < _MAX_SCALED_ROUNDS:
        losses.append(float(np.mean(map_in_threads(_run_boosting_rounds, boosters))))
        best_batch = int(np.argmin(losses)) + 1
        stalled_rounds = (len(losses) - best_batch) * _ROUND_BATCH_SIZE
        if stalled_rounds * learning_rate >= _EARLY_STOPPING_SCALED_ROUNDS:
            break
    round_count = best_batch * _ROUND_BATCH_SIZE
    fold_trees = [extract_trees(booster, round_count) for booster in boosters]
    predictions = [
        TreeEnsemble.join(t).predict_sum(x[rows])
        for t, rows in zip(fold_trees, folds.held, strict=True)
    ]
    gain = (
        np.sum([booster.feature_importance("gain", round_count) for booster in boosters], 0) + 1e-9
    )
    learner = BoostedTrees(
        TreeEnsemble.join([tree for trees in fold_trees for tree in trees]), len(folds)
    )
    return learner, np.concatenate(predictions), gain / gain.sum()


def compute_round_fraction(learner: BoostedTrees, row_count: int) -> float:
    """Return the fraction of the maximum rounds that early stopping used. Noise lowers it."""
    return (
        len(learner.trees.roots)
        / learner.fold_count
        * _choose_learning_rate(row_count)
        / _MAX_SCALED_ROUNDS
    )


def _choose_learning_rate(row_count: int) -> float:
    return float(np.clip(np.sqrt(row_count) / 1200, 0.11, 0.2))


def _run_boosting_rounds(booster: lightgbm.Booster) -> float:
    """Add `_ROUND_BATCH_SIZE` rounds, and return the holdout loss."""
    # The log level is thread-local, and only a call with parameters sets it. That call also resets
    # the thread count, so it takes the booster's parameters.
    if current_thread() is not main_thread():
        lightgbm.Dataset(np.zeros((1, 1)), params=booster.params).construct()
    for _ in range(_ROUND_BATCH_SIZE):
        booster.update()
    return float(booster.eval_valid()[0][2])


def extract_trees(booster: lightgbm.Booster, round_count: int) -> list[Tree]:
    """Return the trees of the first `round_count` rounds, with split nodes before leaves."""
    text = booster.model_to_string(round_count).partition("end of trees")[0]

    def parse_field(name: str) -> Floats:
        return np.array(" ".join(re.findall(rf"\n{name}=(.*)", text)).split(), float)

    leaf_counts = parse_field("num_leaves").astype(int)
    sizes = 2 * leaf_counts - 1
    ends = sizes.cumsum()
    first_leaf = (leaf_counts - 1).repeat(sizes)
    is_split = np.arange(ends[-1]) - (ends - sizes).repeat(sizes) < first_leaf
    feature, left, right = np.full((3, ends[-1]), -1)
    values = np.empty(ends[-1])
    feature[is_split], values[is_split] = parse_field("split_feature"), parse_field("threshold")
    values[~is_split] = parse_field("leaf_value")
    for children, name in ((left, "left_child"), (right, "right_child")):
        child = parse_field(name)
        # LightGBM indexes leaves separately, from −1 downwards.
        children[is_split] = np.where(child < 0, first_leaf[is_split] - child - 1, child)
    tree_slices = map(slice, ends - sizes, ends)
    return [(feature[nodes], values[nodes], left[nodes], right[nodes]) for nodes in tree_slices]
