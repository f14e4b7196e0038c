"""Each training objective, minimised on unlimited data from the thesis's section 4.2."""

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.special import ndtri

from evenband.benchmark.datasets.embedded import Heteroskedastic
from evenband.conformal.families import Absolute, Additive
from evenband.conformal.monotone import Monotone, Multiplicative
from evenband.methods.builtin import METHODS
from evenband.training.objectives import Conformal, NarrowestCovering

pytestmark = pytest.mark.slow

DISTRIBUTION, KNOTS = Heteroskedastic(), 11
ORACLE, MIN_WIDTH = (4.976, [90, 90, 90]), (4.205, [100, 95, 56])


def interpolate(knots, z):
    position = z * (KNOTS - 1)
    left = position.long().clamp(max=KNOTS - 2)
    return torch.lerp(knots[left], knots[left + 1], position - left)


def make_band(g):
    return torch.stack([-g.exp(), g.exp(), 0 * g], -1)


def make_objective(name):
    """The objective, the family, and the outputs of a symmetric band with log half-width g."""
    method = METHODS[name]
    if name == "cqr_romano":
        return NarrowestCovering(0.1), Additive(), lambda g: make_band(g)[..., :2]
    if name == "colombo":
        return method.build_objective(0.1), Monotone(Multiplicative()), lambda g: -g[..., None]
    objective = Conformal(method.family, method.rule, method.loss, 0.1)
    scaled = name == "doicr"
    return (
        objective,
        method.family,
        (lambda g: torch.stack([0 * g, g], -1)) if scaled else make_band,
    )


def measure_calibrated_band(family, outputs_at):
    """The mean width, and the coverage at z = 0, 0.5 and 1, when overall coverage is 90%."""

    def measure(r, z):
        outputs = outputs_at(torch.from_numpy(z)).unbind(-1)
        lower, upper = (bound.numpy() for bound in family.bounds(outputs, torch.tensor(r)))
        return np.mean(upper - lower), DISTRIBUTION.cdf(z, upper) - DISTRIBUTION.cdf(z, lower)

    z = (np.arange(2000) + 0.5) / 2000
    r = brentq(lambda r: measure(r, z)[1].mean() - 0.9, -20, 50)
    return measure(r, z)[0], list(100 * measure(r, np.array([0, 0.5, 1]))[1])


def test_a_constant_band():
    width, coverage = measure_calibrated_band(Absolute(), lambda z: 0 * z[:, None])
    assert width == pytest.approx(6.691, abs=1e-3)
    assert coverage == pytest.approx([100, 100, 49], abs=0.5)


@pytest.mark.parametrize(
    ("name", "optimum", "tolerance"),
    [
        ("cqr", ORACLE, 2),
        ("cqr_romano", (4.438, [100, 88, 82]), 2),
        ("colombo", (4.431, [100, 96, 64]), 2),
        # Their gradient passes through one row of each batch, so they are noisier.
        ("wm_ctr", MIN_WIDTH, 6),
        ("doicr", MIN_WIDTH, 6),
    ],
)
def test_the_objective_leads_to_its_known_band(name, optimum, tolerance, rng):
    objective, family, outputs = make_objective(name)
    knots = torch.full((KNOTS,), 0.5, dtype=torch.float64, requires_grad=True)
    optimiser, steps = torch.optim.Adam([knots], 0.1, betas=(0.9, 0.95)), 700
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        z = rng.random((40, 500))
        y = torch.from_numpy(DISTRIBUTION.compute_target(z, rng.standard_normal(z.shape)))
        optimiser.zero_grad()
        objective(outputs(interpolate(knots, torch.from_numpy(z))), y).mean().backward()
        optimiser.step()
        schedule.step()
    width, coverage = measure_calibrated_band(
        family, lambda z: outputs(interpolate(knots.detach(), z))
    )
    assert width == pytest.approx(optimum[0], rel=0.01)
    assert coverage == pytest.approx(optimum[1], abs=tolerance)


@pytest.mark.parametrize("name", ["q_ctr", "aq_ctr"])
def test_no_change_to_the_oracle_band_lowers_the_calibrated_loss(name):
    """Checked on an exact grid: descent is too noisy where the noise is only 0.06 wide."""
    objective, family, _ = make_objective(name)
    # A Fibonacci lattice covers (z, quantile level) far more evenly than random rows do.
    z, level = (np.arange(196_418) * np.array([[1], [121_393]]) % 196_418 + 0.5) / 196_418
    y, z = torch.from_numpy(DISTRIBUTION.compute_target(z, ndtri(level))), torch.from_numpy(z)

    def make_oracle_band(z, knots=0):
        change = interpolate(torch.zeros(KNOTS, dtype=z.dtype) + knots, z)
        return make_band((1.6448536 * (z + 0.5) ** 4).log() + change) + torch.tensor([-7, 7, 0])

    width, coverage = measure_calibrated_band(family, make_oracle_band)
    assert (width, coverage) == (pytest.approx(ORACLE[0], abs=1e-3), pytest.approx(ORACLE[1]))
    best = objective(make_oracle_band(z), y)
    for perturbation in torch.cat([torch.eye(KNOTS), -torch.eye(KNOTS)]):
        assert objective(make_oracle_band(z, 0.05 * perturbation), y) > best
