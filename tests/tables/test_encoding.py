import numpy as np
import pandas as pd

from evenband.benchmark.datasets.splits import SplitSettings, build_replicas, split_seeds
from evenband.benchmark.datasets.table import Table
from evenband.features.encoding import Encoder
from evenband.features.schema import Schema


def fit_encoder(frame, y, groups=None):
    return Encoder.fit(Schema.infer(frame), frame, y, groups, 0)


def test_no_row_sees_its_own_target_or_its_groups(rng):
    groups = np.arange(3000) // 10
    frame, y = pd.DataFrame({"label": [f"g{g}" for g in groups]}), rng.normal(size=300)[groups]
    encoder, x = fit_encoder(frame, y, groups)
    assert np.corrcoef(encoder.encode(frame)[:, -1], y)[0, 1] > 0.9
    assert not x[:, -1].any()


def test_dates_give_their_calendar_and_missing_values_an_indicator():
    frame = pd.DataFrame({"when": ["2024-02-29 06:00", "2024-03-04 18:30", None]})
    encoder, x = fit_encoder(frame, None)
    expected = [
        [19782.25, 60, 29, 4, 6, 0],
        [19786 + 18.5 / 24, 64, 4, 1, 18.5, 0],
        [*[np.nan] * 5, 1],
    ]
    np.testing.assert_allclose(x, expected)
    np.testing.assert_array_equal(encoder.encode(frame), x)


def test_the_benchmark_encodes_a_table_from_each_seeds_training_rows(houses):
    def encode_seeds(frame, seeds):
        table = Table.from_columns("t", frame.drop(columns="price"), frame["price"].to_numpy())
        splits = split_seeds(table, seeds, SplitSettings())
        return splits, build_replicas(table, splits)

    splits, data = encode_seeds(houses, [0])
    changed = houses.copy()
    changed.loc[np.r_[splits[0].calibration, splits[0].test], ["street", "price", "region"]] = [
        "x",
        0,
        "y",
    ]
    np.testing.assert_array_equal(encode_seeds(changed, [0])[1].x, data.x)
    splits, together = encode_seeds(houses, range(6))
    assert {split.inputs.encoder.width for split in splits} == {together.x.shape[1]}
    np.testing.assert_array_equal(together.features(0)[:, : data.x.shape[1]], data.features(0))
