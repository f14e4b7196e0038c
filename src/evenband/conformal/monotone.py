"""Colombo's scores: any strictly increasing φ of the absolute residual A. Colombo 2023."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from evenband.conformal.families import Bounds, Outputs
from evenband.errors import EvenbandError

Phi = Callable[[Tensor, Outputs], Tensor]
"""φ(A, g). It may also have a closed-form `inverse(r, g)`."""

_LINKS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "identity": (lambda t: t, lambda r: r),
    "log": (torch.log, torch.exp),
    "sigmoid": (lambda t: 1 / (1 + 1 / t), lambda r: r / (1 - r).relu()),
}


@dataclass(frozen=True)
class Multiplicative:
    """φ = link(A·eᵍ): Colombo's A·eᵍ, log A + g and σ(log A + g).

    The link does not reorder scores, so all three give the same intervals and gradients.
    """

    link: Literal["identity", "log", "sigmoid"] = "identity"

    def __post_init__(self) -> None:
        if self.link not in _LINKS:
            raise EvenbandError(f"link must be one of {', '.join(_LINKS)}; got {self.link!r}.")

    def __call__(self, a: Tensor, g: Outputs) -> Tensor:
        return _LINKS[self.link][0](a * _compute_clipped_exp(g[0]))

    def inverse(self, r: Tensor, g: Outputs) -> Tensor:
        return _LINKS[self.link][1](r) / _compute_clipped_exp(g[0])


def quadratic(a: Tensor, g: Outputs) -> Tensor:
    """Return A·exp(g₁) + A²·exp(g₂), which changes the score's shape as well as its scale."""
    return a * (_compute_clipped_exp(g[0]) + a * _compute_clipped_exp(g[1]))


def _compute_clipped_exp(g: Tensor) -> Tensor:
    """Return exp(clip(g, −8, 8)). A network extrapolates linearly, so eᵍ could overflow."""
    return g.clamp(-8, 8).exp()


@dataclass(frozen=True)
class Monotone:
    """±φ⁻¹(r, g), for residuals. The outputs are g."""

    phi: Phi

    def score(self, outputs: Outputs, y: Tensor) -> Tensor:
        return self.phi(y.abs(), outputs)

    def bounds(self, outputs: Outputs, r: Tensor) -> Bounds:
        inverse = getattr(self.phi, "inverse", None)
        radius = inverse(r, outputs) if inverse else invert(self.phi, r, outputs)
        return -radius, radius


def invert(phi: Phi, r: Tensor, g: Outputs) -> Tensor:
    """Return the A with φ(A, g) = r, differentiable in r and g.

    Bisection on log A finds the root. One Newton step from that detached root then carries the
    implicit gradient, dA = (dr − ∂φ/∂g · dg) / (∂φ/∂A).
    """
    log_range, iteration_count = (80.0, 50) if r.dtype == torch.float64 else (16.0, 16)
    with torch.no_grad():
        log_root = r.new_zeros(torch.broadcast_shapes(r.shape, g[0].shape))
        for i in range(1, iteration_count + 1):
            # Where φ equals r the root also moves up, so that the set includes a flat segment.
            log_root.add_(
                (r - phi(log_root.exp(), g)).sign_().add_(0.5).sign_(), alpha=log_range / 2**i
            )
    root = log_root.exp()
    with torch.enable_grad():
        probe = root.clone().requires_grad_()
        (slope,) = torch.autograd.grad(phi(probe, [output.detach() for output in g]).sum(), probe)
    slope = slope.masked_fill(slope <= 0, torch.inf)
    return (root + (r - phi(root, g)) / slope).relu()


def require_valid(phi: Phi, g: Tensor) -> None:
    """Raise unless φ is strictly increasing in A, with a range that does not depend on x.

    `g` has test outputs in float64, with shape (outputs, rows).
    """
    grid = torch.logspace(-6, 6, 97, dtype=g.dtype)[:, None]
    limits = phi(g.new_tensor([0.0, 1e100, torch.inf])[:, None], g)
    minimum, maximum = limits[0], torch.where(limits[2].isnan(), limits[1], limits[2])
    values = phi(grid, g)
    # A bounded φ rounds to its limit, which is not a violation of monotonicity.
    is_increasing = (values[1:] > values[:-1]) | torch.isclose(
        values[:-1], maximum, rtol=1e-12, atol=0
    )
    if not (is_increasing.all() and (maximum > minimum).all()):
        raise EvenbandError("phi must be strictly increasing in the absolute residual A.")
    for limit, location in ((minimum, "at A = 0"), (maximum, "as A grows")):
        if not torch.allclose(limit, limit[:1]):
            raise EvenbandError(
                f"phi must have the same range for every row, but {location} it ranges from "
                f"{limit.min():.3g} to {limit.max():.3g}. Let g scale A instead of shifting it."
            )
