import numpy as np
import pytest
import torch

from evenband.conformal.monotone import Monotone, Multiplicative, invert, quadratic, require_valid
from evenband.conformal.thresholds import AllPairs
from evenband.errors import EvenbandError
from evenband.methods.adaptive import Colombo
from evenband.training.losses import width
from evenband.training.networks import TwoParameter
from evenband.training.objectives import Conformal


@pytest.fixture
def batch(rng):
    g = torch.from_numpy(rng.normal(size=(1, 20, 1))).requires_grad_()
    return g, torch.from_numpy(rng.normal(size=(1, 20)))


def with_gradient(loss, g):
    return loss.sum(), *torch.autograd.grad(loss.sum(), g)


@pytest.mark.parametrize("link", ["identity", "log", "sigmoid"])
def test_every_link_and_the_linear_time_form_equal_the_double_loop(batch, link):
    g, residuals = batch
    a, s, n = residuals[0].abs(), (-g[0, :, 0]).exp(), 20
    pairs = sum(a[j] / s[j] * s[i] for i in range(n) for j in range(n) if i != j)
    torch.testing.assert_close(pairs, (a / s).sum() * s.sum() - a.sum())
    expected = with_gradient(2 * pairs / (n * (n - 1)), g)

    phi = Multiplicative(link)
    general = Conformal(Monotone(phi), AllPairs(), width, 0.1)
    by_bisection = Conformal(Monotone(lambda a, g: phi(a, g)), AllPairs(), width, 0.1)
    for objective in (Colombo(phi).build_objective(0.1), general, by_bisection):
        torch.testing.assert_close(with_gradient(objective(g, residuals), g), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 3e-3)])
def test_the_implicit_gradient_equals_the_closed_form(rng, dtype, tolerance):
    g = torch.tensor(rng.normal(size=(2, 50)), dtype=dtype, requires_grad=True)
    r = torch.tensor(rng.lognormal(0, 2, size=50), dtype=dtype, requires_grad=True)
    b, c = g.exp()
    closed = 2 * r / (b + (b * b + 4 * c * r).sqrt())
    actual, expected = (
        (root, *torch.autograd.grad(root.sum(), [g, r]))
        for root in (invert(quadratic, r, g), closed)
    )
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=0)


def test_a_zero_threshold_inverts_to_zero():
    assert invert(quadratic, torch.zeros(3), torch.zeros(2, 3)).max() < 1e-10


@pytest.mark.parametrize(
    "phi",
    [
        quadratic,
        Multiplicative("log"),
        Multiplicative("sigmoid"),
        lambda a, g: 1 - (-a * g[0].exp()).exp(),
        lambda a, g: a / (a + g[0].exp()),
    ],
)
def test_a_valid_phi_is_accepted_and_inverted(phi, rng):
    g = torch.from_numpy(rng.normal(size=(2, 30)))
    require_valid(phi, g)
    a = torch.from_numpy(rng.random(30))
    torch.testing.assert_close(invert(phi, phi(a, g), g), a)


@pytest.mark.parametrize(
    ("phi", "message"),
    [
        (lambda a, g: torch.sigmoid(a + g[0] ** 2), "same range"),
        (lambda a, g: a.tanh() * g[0].exp(), "same range"),
        (lambda a, g: a * g[0], "strictly increasing"),
        (lambda a, g: (a - 1).square() * g[0].exp(), "strictly increasing"),
        (lambda a, g: a.floor() * g[0].exp(), "strictly increasing"),
    ],
)
def test_an_invalid_phi_is_rejected(phi, message, rng):
    with pytest.raises(EvenbandError, match=message):
        require_valid(phi, torch.from_numpy(rng.normal(size=(1, 30))))


def test_the_two_parameter_example_is_colombos_formula():
    network, x = TwoParameter(1, 1), torch.linspace(-2, 2, 9)
    network.theta.data = torch.tensor([1.5, 0.7])
    score = Multiplicative()(torch.tensor(3.0), network(x[:, None]).T).detach()
    np.testing.assert_allclose(score, 3 * torch.sigmoid(1.5 * (1 - 0.7 * x**2)), rtol=1e-5)
