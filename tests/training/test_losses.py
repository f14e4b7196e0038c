import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import lognorm

from evenband.conformal.families import Additive, LogScaled
from evenband.conformal.thresholds import LeaveOneOut, SplitBatch
from evenband.errors import EvenbandError
from evenband.evaluation.metrics import compute_interval_score
from evenband.training.losses import adaptive_interval_score, compute_quantile_loss, pinball, width
from evenband.training.objectives import (
    Conformal,
    NarrowestCovering,
    QuantileGrid,
)


def compute_reference_pinball(prediction, y, level):
    return torch.where(y > prediction, level * (y - prediction), (1 - level) * (prediction - y))


@pytest.fixture
def batch(rng):
    outputs = torch.from_numpy(rng.normal([-1, 1, 0], [0.3, 0.3, 1], size=(1, 128, 3)))
    return outputs.requires_grad_(), torch.from_numpy(rng.normal(size=(1, 128)))


def test_quantile_loss_on_a_worked_example():
    loss = compute_quantile_loss(torch.tensor([1.0, 0]), torch.tensor([0.0, 2]), torch.tensor(0.9))
    assert loss.mean() == pytest.approx(0.95)


def test_the_quantile_grid_is_the_mean_pinball_loss(batch):
    outputs, y = batch
    expected = compute_reference_pinball(
        outputs, y[..., None], torch.tensor([0.25, 0.5, 0.75])
    ).mean()
    actual = QuantileGrid()(outputs, y).sum()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, outputs) for loss in (actual, expected)))


def test_pinball_is_both_tails_and_half_alpha_times_the_interval_score(batch):
    (lower, upper, _), y = batch[0].detach().unbind(-1), batch[1]
    loss = pinball((), (lower, upper), y, 0.1)
    both = compute_reference_pinball(lower, y, 0.05) + compute_reference_pinball(upper, y, 0.95)
    torch.testing.assert_close(loss, both)
    scores = compute_interval_score(lower.numpy(), upper.numpy(), y.numpy(), 0.1)
    np.testing.assert_allclose(loss, 0.05 * scores)


def test_the_gradient_flows_through_the_threshold(batch):
    outputs, y = batch

    def compute_shift_gradient(rule):
        loss = Conformal(Additive(), rule, pinball, 0.1)(outputs, y)
        return (torch.autograd.grad(loss, outputs)[0] * torch.tensor([-1, 1, 0])).sum()

    def detach_threshold(scores, alpha):
        return LeaveOneOut()(scores.detach(), alpha)

    assert compute_shift_gradient(LeaveOneOut()) == pytest.approx(0, abs=1e-12)
    assert compute_shift_gradient(detach_threshold) == pytest.approx(0.00625)


@pytest.mark.parametrize(
    ("family", "rule"), [(Additive(), LeaveOneOut()), (LogScaled(), SplitBatch())]
)
def test_the_width_loss_learns_from_y(batch, family, rule):
    outputs, y = batch
    objective = Conformal(family, rule, width, 0.1)
    (up,), (down,) = (torch.autograd.grad(objective(outputs, y + c), outputs) for c in (9, -9))
    # Raising every bound, or the centre, helps when the targets lie above and hurts when below.
    raised = slice(0, 2 if family == Additive() else 1)
    assert up[..., raised].sum() < 0 < down[..., raised].sum()


def test_crossed_bounds_have_zero_width_and_are_penalised():
    outputs, y = torch.tensor([[[1.0, 0.0], [0.0, 3.0]]]), torch.zeros(1, 2)
    assert Conformal(Additive(), None, width, 0.1)(outputs, y) == 1.5
    assert Conformal(Additive(), None, width, 0.1, crossing_penalty=100)(outputs, y) == 51.5


def test_the_adaptive_score_is_two_weighted_pinball_losses(batch):
    (lower, upper, raw), y = batch[0].unbind(-1), batch[1]
    beta = 0.099 * raw.tanh()
    a, b = (0.1 - beta) / 2, (0.1 + beta) / 2
    expected = (
        compute_reference_pinball(lower, y, a) / a + compute_reference_pinball(upper, y, 1 - b) / b
    )
    actual = adaptive_interval_score((lower, upper, raw), (lower, upper), y, 0.1)
    torch.testing.assert_close(actual, expected)


def test_the_adaptive_optimum_on_a_lognormal():
    y = torch.from_numpy(lognorm(0.5).ppf((np.arange(40_000) + 0.5) / 40_000))

    def compute_loss(point):
        outputs = torch.from_numpy(point)
        return adaptive_interval_score(outputs, outputs[:2], y, 0.1).mean().item()

    lower, upper, raw = minimize(compute_loss, [0.4, 2, 1], method="Nelder-Mead", tol=1e-7).x
    assert 0.099 * np.tanh(raw) == pytest.approx(0.0864, abs=2e-4)
    assert [lower, upper] == pytest.approx([0.291, 1.936], abs=2e-3)


def test_romanos_rule_is_the_width_where_coverage_is_enough():
    y = torch.arange(10.0).expand(2, 10)
    outputs = torch.tensor([[0.0, 7], [0.0, 6]])[:, None].expand(2, 10, 2)
    loss, criterion = NarrowestCovering(0.1).validate(outputs, y, 128)
    assert criterion.tolist() == [7, np.inf]
    torch.testing.assert_close(loss, NarrowestCovering(0.1)(outputs, y))


@pytest.mark.parametrize(("rows", "batches"), [(128, [50, 50, 28]), (109, [50, 50]), (30, [30])])
def test_validation_calibrates_in_mini_batches(batch, rows, batches):
    outputs, y = (part[:, :rows].detach() for part in batch)
    objective, used = Conformal(Additive(), LeaveOneOut(), pinball, 0.1), sum(batches)
    parts = zip(outputs[:, :used].split(batches, 1), y[:, :used].split(batches, 1), strict=True)
    expected = sum(objective(*part) * part[1].shape[1] for part in parts) / used
    torch.testing.assert_close(objective.validate(outputs, y, 50), expected)


def test_a_loss_that_mixes_replicas_is_rejected(batch):
    with pytest.raises(EvenbandError, match="one value for each row"):
        Conformal(Additive(), None, lambda *arguments: width(*arguments).mean(), 0.1)(*batch)
