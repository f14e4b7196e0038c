"""Each gradient kernel, against autograd on the objective's torch definition."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch

from evenband.conformal.families import Additive, LogScaled
from evenband.conformal.thresholds import LeaveOneOut, SplitBatch
from evenband.errors import EvenbandError
from evenband.training.losses import adaptive_interval_score, pinball, width
from evenband.training.objectives import Conformal, NarrowestCovering, QuantileGrid, SquaredError

Q_CTR = Conformal(Additive(), LeaveOneOut(), pinball, 0.1, 100)
CONFORMAL = [
    Conformal(family, rule, loss, alpha, penalty)
    for family, rule, loss, (alpha, penalty) in product(
        [Additive(), LogScaled(), LogScaled(0.5)],
        [None, LeaveOneOut(), SplitBatch()],
        [pinball, width, adaptive_interval_score],
        [(0.1, 100), (0.3, 0)],
    )
]
CASES = {
    "conformal": [(objective, 3) for objective in CONFORMAL] + [(Q_CTR, 2)],
    "quantile_grid": [(QuantileGrid(), 99), (QuantileGrid(), 1)],
    "narrowest_covering": [(NarrowestCovering(0.1), 2), (NarrowestCovering(0.7), 2)],
    "squared_error": [(SquaredError(), 1)],
}


def compute_autograd_gradient(objective, outputs, y):
    leaf = torch.tensor(outputs, dtype=torch.float64, requires_grad=True)
    losses = objective(leaf, torch.tensor(y, dtype=torch.float64))
    return losses.detach().numpy(), torch.autograd.grad(losses.sum(), leaf)[0].numpy()


def draw_batch(rng, row_count, output_count):
    outputs = rng.normal(size=(3, row_count, output_count))
    return outputs.astype("f4"), rng.normal(size=(3, row_count)).astype("f4")


def assert_equals_autograd(objective, outputs, y):
    expected = compute_autograd_gradient(objective, outputs, y)
    for actual, reference in zip(objective.compute_gradient(outputs, y), expected, strict=True):
        tolerance = 1e-5 * abs(reference).max()
        np.testing.assert_allclose(actual, reference, 1e-5, tolerance, err_msg=repr(objective))


@pytest.mark.parametrize("kind", CASES)
def test_a_kernel_equals_autograd(kind, rng):
    for objective, output_count in CASES[kind]:
        assert objective.get_kernel() is not None
        for row_count in (objective.min_rows(), 37, 128):
            assert_equals_autograd(objective, *draw_batch(rng, row_count, output_count))


@pytest.mark.parametrize("kind", CASES)
def test_a_kernels_validation_loss_equals_torch(kind, rng):
    for (objective, output_count), row_count in product(CASES[kind], (30, 100, 105, 128)):
        outputs, y = draw_batch(rng, row_count, output_count)
        expected = objective.validate(torch.tensor(outputs), torch.tensor(y), 50)
        actual = objective.compute_validation_loss(outputs, y, 50)
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("objective", [Q_CTR, replace(Q_CTR, rule=SplitBatch(), loss=width)])
def test_duplicate_rows_share_the_gradient_of_autograd(objective, rng):
    """Any of the tied rows may carry the threshold's gradient, so their sums are compared."""
    outputs, y = (np.round(64 * values) / 64 for values in draw_batch(rng, 16, 2))
    outputs, y = np.tile(outputs, (1, 8, 1)), np.tile(y, 8)
    losses, gradient = objective.compute_gradient(outputs, y)
    expected_losses, expected = compute_autograd_gradient(objective, outputs, y)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-6)
    sums = [values.reshape(3, 8, 16, 2).sum(1) for values in (gradient, expected)]
    np.testing.assert_allclose(*sums, atol=1e-5)


@pytest.mark.parametrize("kind", CASES)
def test_a_nan_output_gives_a_nan_loss_in_its_replica_only(kind, rng):
    for objective, output_count in CASES[kind]:
        outputs, y = draw_batch(rng, 40, output_count)
        outputs[1, -1] = np.nan
        assert list(np.isnan(objective.compute_gradient(outputs, y)[0])) == [False, True, False]


def test_custom_parts_and_subclasses_use_autograd(rng):
    class DoubledRadius(Additive):
        def bounds(self, outputs, r):
            return super().bounds(outputs, 2 * r)

    class MeanScore(LeaveOneOut):
        def __call__(self, scores, alpha):
            return scores.mean(-1, keepdim=True), slice(None)

    def double_loss(parent):
        methods = {"__call__": lambda self, *batch: 2 * parent.__call__(self, *batch)}
        return type("Doubled", (parent,), methods)

    cases = [
        (replace(Q_CTR, family=DoubledRadius()), 2),
        (replace(Q_CTR, rule=MeanScore()), 2),
        (replace(Q_CTR, loss=lambda *arguments: width(*arguments) ** 2), 2),
        (double_loss(Conformal)(Additive(), None, pinball, 0.1), 2),
        (double_loss(NarrowestCovering)(0.1), 2),
        (double_loss(QuantileGrid)(), 5),
        (double_loss(SquaredError)(), 1),
    ]
    for objective, output_count in cases:
        assert objective.get_kernel() is None
        assert_equals_autograd(objective, *draw_batch(rng, 40, output_count))


@pytest.mark.parametrize(("loss", "output_count"), [(pinball, 1), (adaptive_interval_score, 2)])
def test_too_few_outputs_is_an_error(loss, output_count, rng):
    with pytest.raises(EvenbandError, match=f"n_outputs >= {output_count + 1}; got {output_count}"):
        replace(Q_CTR, loss=loss).compute_gradient(*draw_batch(rng, 40, output_count))
