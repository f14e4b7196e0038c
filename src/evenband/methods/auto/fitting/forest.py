"""Extremely randomised trees. Geurts et al. 2006."""

import numpy as np
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor

from evenband.arrays import Floats
from evenband.core.parallel import map_in_threads
from evenband.core.randomness import create_generator
from evenband.methods.auto.features import Features
from evenband.methods.auto.fitting.folds import SMALL_TABLE_ROWS, Folds
from evenband.methods.auto.learners import BasePrediction, Forest
from evenband.methods.auto.trees import Tree, TreeEnsemble

# (tree count, in-bag fraction). Both settings leave a similar number of out-of-bag trees per row.
_SMALL_TABLE_BAGGING, _LARGE_TABLE_BAGGING = (80, 0.75), (40, 0.6)
_MAX_FEATURES, _MAX_ROWS_PER_TREE = 32, 15_000


def fit_forest(features: Features, z: Floats, folds: Folds) -> tuple[Forest, BasePrediction]:
    """Return the forest, and its out-of-bag predictions for the holdout rows.

    Each group of rows is in the bag of a fixed fraction of the trees.
    """
    generator = create_generator(folds.seed, "forest")
    tree_count, bag_fraction = (
        _SMALL_TABLE_BAGGING if len(z) < SMALL_TABLE_ROWS else _LARGE_TABLE_BAGGING
    )
    bag_pattern = np.arange(tree_count) < max(
        int(tree_count * min(bag_fraction, _MAX_ROWS_PER_TREE / len(z))), 1
    )
    in_bag = generator.permuted(np.tile(bag_pattern, (folds.groups.max() + 1, 1)), axis=1).T
    x = features.encode_in_blocks(lambda block: block.ranks[:, :_MAX_FEATURES])
    seeds = generator.integers(2**31, size=tree_count)
    weights = folds.weights if folds.is_weighted else None

    def fit_tree(i: int) -> Tree:
        rows = np.flatnonzero(in_bag[i][folds.groups])
        rows = rows if len(rows) else np.arange(1)
        model = ExtraTreeRegressor(min_samples_leaf=2, max_features=0.5, random_state=seeds[i])
        # On a small table, validation takes longer than fitting.
        with config_context(skip_parameter_validation=True):
            row_weights = None if weights is None else weights[rows]
            tree = model.fit(x[rows], z[rows], row_weights, check_input=False).tree_
        values = np.where(tree.children_left < 0, tree.value[:, 0, 0], tree.threshold)
        return tree.feature.copy(), values, tree.children_left.copy(), tree.children_right.copy()

    forest = Forest(TreeEnsemble.join(map_in_threads(fit_tree, range(tree_count))))
    holdout_indices = folds.held.ravel()
    return forest, forest.predict(
        features.take(holdout_indices), in_bag[:, folds.groups[holdout_indices]]
    )
