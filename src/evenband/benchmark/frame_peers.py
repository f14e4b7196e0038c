"""The peers for random splits that need a table's columns, and not only its encoded features."""

from collections.abc import Callable
from dataclasses import dataclass

import lightgbm
import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.benchmark.coverage_groups import build_indicators
from evenband.benchmark.datasets.splits import Split, build_replicas
from evenband.benchmark.datasets.table import Table
from evenband.benchmark.peers import ExternalMethod, train_mapie

PredictTestBounds = Callable[[], Floats]
"""Calibrates, and returns the test rows' bounds, of shape (rows, 2)."""


@dataclass(frozen=True)
class FramePeer(ExternalMethod):
    """`train(table, split, alpha)` fits on the split's training rows."""

    train: Callable[[Table, Split, float], PredictTestBounds]


def train_skrub_mapie(table: Table, split: Split, alpha: float) -> PredictTestBounds:
    """Fit `mapie_cqr` on the output of skrub's `TableVectorizer`, with its default encoders."""
    from skrub import StringEncoder, TableVectorizer

    def take_frame(rows: Ints) -> pd.DataFrame:
        return pd.DataFrame(table.take_rows(rows)).rename(columns=str).reset_index(drop=True)

    def encode(rows: Ints) -> Floats:
        return vectorizer.transform(take_frame(rows)).to_numpy(float)

    vectorizer = TableVectorizer(high_cardinality=StringEncoder(random_state=split.seed))
    x = vectorizer.fit_transform(take_frame(split.train)).to_numpy(float)
    calibrate = train_mapie(x, table.y[split.train], alpha, split.seed)
    return lambda: calibrate(encode(split.calibration), table.y[split.calibration])(
        encode(split.test)
    )


def train_mapie_conditional(table: Table, split: Split, alpha: float) -> PredictTestBounds:
    """Fit LightGBM for MAPIE's conditional regressor, whose feature map is the groups' indicators.

    MAPIE passes one array to the model and to the feature map, so that array holds both inputs.
    """
    from mapie.conditional_conformal_prediction import ConditionalSplitConformalRegressor

    rows = np.concatenate([split.train, split.calibration, split.test])
    held_out = split.encode_features(table, rows[len(split.train) :])
    features = [
        build_replicas(table, [split]).features(0),
        split.scaling.transform_features(held_out),
    ]
    indicators = build_indicators(table, split, alpha, rows).to_numpy(float)
    train, calibration, test = np.split(
        np.hstack([indicators, np.vstack(features)]), [len(split.train), -len(split.test)]
    )
    model = lightgbm.LGBMRegressor(random_state=split.seed, n_jobs=1, verbose=-1)
    regressor = ConditionalSplitConformalRegressor(
        lambda x: x[:, : indicators.shape[1]], model.fit(train, table.y[split.train]), 1 - alpha
    )

    def predict_test_bounds() -> Floats:
        regressor.conformalize(calibration, table.y[split.calibration])
        return regressor.predict_interval(test)[1][:, :, 0]

    return predict_test_bounds


GROUP_PEERS = {
    "mapie_conditional": FramePeer(train_mapie_conditional, libraries=("mapie", "cvxpy")),
}
"""The peers that run only on a dataset with `coverage_by`."""
FRAME_PEERS = GROUP_PEERS | {
    "skrub_mapie_cqr": FramePeer(train_skrub_mapie, libraries=("skrub", "mapie")),
}
