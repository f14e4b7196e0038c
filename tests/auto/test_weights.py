"""Row weights in `auto`'s learners."""

import numpy as np
import pytest

from evenband.errors import EvenbandError
from evenband.methods.auto.features import Features
from evenband.models.options import Options
from evenband.models.training import train_predictor


def predict_medians(predictor, x):
    return predictor.get_points(x, predictor.predict_sets(x))


@pytest.mark.slow
def test_equal_weights_change_nothing_and_a_zero_weight_excludes_the_row(rng):
    x = rng.normal(size=(80, 2))
    y = x[:, 0] + rng.normal(size=80)
    expected = predict_medians(train_predictor(Options(), x[:60], y[:60]), x)
    for row_count, weights in ((60, np.ones(60)), (80, np.repeat([0.1, 0], [60, 20]))):
        predictor = train_predictor(Options(), x[:row_count], y[:row_count], weights=weights)
        np.testing.assert_array_equal(predict_medians(predictor, x), expected)


@pytest.mark.slow
def test_inverse_probability_weights_remove_a_selection_bias_from_every_learner(rng):
    x, noise = rng.normal(size=(1500, 2)), rng.normal(size=1500)
    probabilities = np.where(noise > 0, 1, 0.25)
    is_sampled = rng.random(1500) < probabilities
    y = x[:, 0] + noise
    predictor = train_predictor(
        Options(), x[is_sampled], y[is_sampled], weights=1 / probabilities[is_sampled]
    )
    x = rng.normal(size=(1500, 2))
    # Without weights, the mean is biased by 0.48 and the median by 0.49.
    assert abs(np.mean(predict_medians(predictor, x) - x[:, 0])) < 0.15
    stage, scale = predictor.fitted.first_stage, predictor.fitted.target_scale
    features = Features(stage.encoding, predictor.scale_features(x))
    for name, learner in stage.learners.items():
        points = predictor.restore(x, scale.restore(learner.predict(features).point))
        assert abs(np.mean(points - x[:, 0])) < 0.3, name


def test_a_method_without_weight_support_names_those_with_it():
    with pytest.raises(EvenbandError, match=r"cqr cannot use sample_weight.*: auto"):
        train_predictor(Options(method="cqr"), np.eye(9), np.arange(9.0), weights=np.ones(9))


def test_weights_that_are_all_zero_are_rejected():
    with pytest.raises(EvenbandError, match="sample_weight is 0"):
        train_predictor(Options(), np.eye(9), np.arange(9.0), weights=np.zeros(9))
