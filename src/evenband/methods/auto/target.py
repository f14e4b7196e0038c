"""The latent scale on which `auto` models the target."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from evenband.arrays import Bools, Floats, Ints

# At this knee the asinh transform is effectively linear.
_LINEAR_KNEE = 1e4
_KNEES = (_LINEAR_KNEE, 3.0, 1.0, 0.3, 0.1, 0.03)
_MIN_ATOM_FRACTION, _MIN_ATOM_ROWS = 0.01, 3
_MAX_GRID_POINTS, _LINEARITY_SAMPLE_ROWS = 10_000, 2000
# A bound may exceed the maximum target by this multiple of its distance from the median.
_EXTRAPOLATION_FACTOR = 1.0


@dataclass(frozen=True)
class TargetScale:
    """z = asinh((y − anchor) / knee) / spread + offsets[number of atoms below y].

    An atom is a frequent value, such as 0 or a cap, or any grid value of a `rounded` target. Its
    latent cell is [`low`, `high`]. `before` and `after` are the nearest bounds that exclude it.
    These five arrays are padded with infinite sentinels. Bounds are clipped to [`floor`,
    `ceiling`], which are scalars or have a value per row.
    """

    anchor: float
    knee: float
    spread: float
    offsets: Floats
    atoms: Floats
    low: Floats
    high: Floats
    before: Floats
    after: Floats
    floor: Floats | float
    ceiling: Floats | float
    rounded: bool = False

    @classmethod
    def fit(
        cls,
        y: Floats,
        x: Floats | None = None,
        warp: bool = True,
        atoms: bool = True,
    ) -> Self:
        """Fit the scale to training targets. `warp` enables the asinh, and `atoms` the atoms.

        The asinh is also disabled if y is linear in the features `x`.
        """
        counts: Ints
        values, counts = np.unique(y, return_counts=True)
        anchor, knee = _fit_asinh_parameters(values, counts) if warp else (0.0, _LINEAR_KNEE)
        if x is not None and _is_linear(x, y, anchor, knee):
            anchor, knee = 0.0, _LINEAR_KNEE
        latent = np.arcsinh((y - anchor) / knee)
        centre, spread = float(latent.mean()), float(latent.std()) or 1.0

        is_atom = counts >= _MIN_ATOM_FRACTION * len(y)
        is_atom[[0, -1]] = True
        is_atom &= atoms & (counts >= _MIN_ATOM_ROWS)
        floor = values[0] if is_atom[0] else -_compute_upper_limit(-y)
        ceiling = values[-1] if is_atom[-1] else _compute_upper_limit(y)
        grid = _detect_grid(values, counts, floor, ceiling) if atoms else None
        if grid is not None:
            values, counts = grid
            is_atom, floor, ceiling = np.full(len(values), True), values[0], values[-1]

        transformed, atom_indices = np.arcsinh((values - anchor) / knee), np.flatnonzero(is_atom)
        edges = np.r_[-np.inf, (transformed[1:] + transformed[:-1]) / 2, np.inf]
        # Widen a frequent value's cell to its fraction of the rows, so that a smooth density fits.
        fractions = counts[atom_indices] / len(y)
        extra_widths = (fractions - np.diff(edges)[atom_indices] / spread).clip(0) * (
            fractions >= _MIN_ATOM_FRACTION
        )
        offsets = np.r_[0, extra_widths.cumsum()] - centre / spread - extra_widths.sum() / 2
        midpoints = (anchor + knee * np.sinh(edges)).clip(values[0], values[-1])
        before = np.where(np.r_[False, is_atom[:-1]], np.roll(values, 1), midpoints[:-1])
        after = np.where(np.r_[is_atom[1:], False], np.roll(values, -1), midpoints[1:])
        return cls(
            anchor=anchor,
            knee=knee,
            spread=spread,
            offsets=np.pad(offsets, 1, mode="edge"),
            atoms=_pad_with_infinities(values[atom_indices]),
            low=_pad_with_infinities(edges[atom_indices] / spread + offsets[:-1]),
            high=_pad_with_infinities(edges[atom_indices + 1] / spread + offsets[1:]),
            before=_pad_with_infinities(before[atom_indices]),
            after=_pad_with_infinities(after[atom_indices]),
            floor=float(floor),
            ceiling=float(ceiling),
            rounded=grid is not None,
        )

    def latent(self, y: Floats) -> Floats:
        """Return z for each target."""
        below, up_to = self.atoms.searchsorted(y, "left"), self.atoms.searchsorted(y, "right")
        offset = (self.offsets[below] + self.offsets[up_to]) / 2
        return np.arcsinh((y - self.anchor) / self.knee) / self.spread + offset

    def snap_to_atoms(self, y: Floats) -> Floats:
        """Return y, with each value within rounding error of an atom replaced by that atom."""
        tolerance = 5e-14 * (1 + np.abs(y))
        atom = self.atoms[self.atoms.searchsorted(y - tolerance)]
        return np.where(atom <= y + tolerance, atom, y)

    def find_cell(self, z: Floats) -> tuple[Ints, Bools]:
        """Return the first atom whose cell ends at or above z, and whether z is in that cell."""
        atom = self.high.searchsorted(z)
        return atom, z >= self.low[atom]

    def restore(self, z: Floats) -> Floats:
        """Return the target at z. Every z in an atom's cell maps to that atom."""
        atom, is_in_cell = self.find_cell(z)
        transformed = ((z - self.offsets[atom]) * self.spread).clip(-100, 100)
        y = np.where(is_in_cell, self.atoms[atom], self.anchor + self.knee * np.sinh(transformed))
        return y.clip(self.floor, self.ceiling)

    def compute_derivative(self, z: Floats) -> Floats:
        """Return dy/dz, up to a constant."""
        return np.cosh(((z - self.offsets[self.find_cell(z)[0]]) * self.spread).clip(-20, 20))

    def compute_censoring_intervals(
        self, y: Floats, max_half_width: float
    ) -> tuple[Floats, Floats]:
        """Return the latent interval that represents each training target.

        It is an atom's cell, or else extends halfway to the adjacent targets, by at most
        `max_half_width`.
        """
        values, inverse = np.unique(y, return_inverse=True)
        z = self.latent(values)
        edges = np.r_[z[0] - 1e-3, (z[1:] + z[:-1]) / 2, z[-1] + 1e-3]
        atom = self.atoms.searchsorted(values)
        is_atom = self.atoms[atom] == values
        low = np.where(is_atom, self.low[atom], np.maximum(edges[:-1], z - max_half_width))
        high = np.where(is_atom, self.high[atom], np.minimum(edges[1:], z + max_half_width))
        # Truncate the interval of a target at the cell of an adjacent atom.
        low = np.where(is_atom, low, np.maximum(low, self.high[atom - 1]))
        high = np.where(is_atom, high, np.minimum(high, self.low[atom]))
        return low[inverse], high[inverse]

    def reflect(self) -> Self:
        """Return the scale of −y, on which a lower bound is an upper one."""
        return replace(
            self,
            anchor=-self.anchor,
            offsets=-self.offsets[::-1],
            atoms=-self.atoms[::-1],
            low=-self.high[::-1],
            high=-self.low[::-1],
            before=-self.after[::-1],
            after=-self.before[::-1],
            floor=-self.ceiling,
            ceiling=-self.floor,
        )


@dataclass(frozen=True)
class TargetLimits:
    """Limits bounds to [`floor`, `ceiling`], near the range of the training targets.

    The training predictions span [`min_prediction`, `max_prediction`]. For a prediction outside
    that range, the limit on that side is extended by the excess.
    """

    floor: float
    ceiling: float
    min_prediction: float
    max_prediction: float

    @classmethod
    def fit(cls, y: Floats, predictions: Floats) -> Self:
        return cls(
            -_estimate_tail_end(-y),
            _estimate_tail_end(y),
            float(predictions.min()),
            float(predictions.max()),
        )

    def apply(self, scale: TargetScale, predictions: Floats) -> TargetScale:
        """Return the scale with a floor and a ceiling for each prediction."""
        floor = self.floor - (self.min_prediction - predictions).clip(0)
        ceiling = self.ceiling + (predictions - self.max_prediction).clip(0)
        return replace(
            scale, floor=floor.clip(scale.floor), ceiling=ceiling.clip(max=scale.ceiling)
        )


def _pad_with_infinities(values: Floats) -> Floats:
    return np.r_[-np.inf, values, np.inf]


def _compute_upper_limit(y: Floats) -> float:
    """Return the maximum upper bound, which allows for a heavy tail or a trend."""
    maximum = y.max()
    trend = _EXTRAPOLATION_FACTOR * (maximum - np.median(y))
    return float(max(maximum + trend, _estimate_tail_end(y)))


def _estimate_tail_end(y: Floats) -> float:
    """Return the maximum target plus the range of the five largest targets."""
    sorted_y = np.sort(y)
    return float(2 * sorted_y[-1] - sorted_y[-min(5, len(y))])


def _detect_grid(
    values: Floats, counts: Ints, floor: float, ceiling: float
) -> tuple[Floats, Ints] | None:
    """Return every possible value and its count, if the target is rounded to a coarse grid."""
    if not 2 < len(values) <= counts.sum() / 2:
        return None
    min_spacing = np.diff(values).min()
    if ceiling - floor > _MAX_GRID_POINTS * min_spacing:
        return None
    steps = np.r_[0, np.round(np.diff(values) / min_spacing).cumsum()].astype(int)
    step = (values[-1] - values[0]) / steps[-1]
    if np.abs(values[0] + step * steps - values).max() > 1e-3 * step:
        return None
    steps_below, steps_above = int((values[0] - floor) / step), int((ceiling - values[-1]) / step)
    points = values[0] + step * np.arange(-steps_below, steps[-1] + steps_above + 1)
    all_counts = np.zeros(len(points), int)
    points[steps_below + steps], all_counts[steps_below + steps] = values, counts
    return points, all_counts


def _is_linear(x: Floats, y: Floats, anchor: float, knee: float) -> bool:
    """Return whether a linear model has a higher likelihood without the asinh, by 0.05 per row.

    A target may be skewed only because its features are. The asinh would then make a linear
    relation nonlinear.
    """
    stride = max(len(y) // _LINEARITY_SAMPLE_ROWS, 1)
    x, y = x[::stride], y[::stride]
    if len(y) < 3 * (x.shape[1] + 1):
        return False
    scaled, design = (y - anchor) / knee, np.column_stack([x, np.ones(len(y))])
    targets = np.column_stack([scaled, np.arcsinh(scaled)])
    fitted = design @ np.linalg.lstsq(design, targets)[0]
    linear_loss, asinh_loss = np.log(np.abs(targets - fitted).mean(axis=0) + 1e-300)
    log_jacobian = np.log(np.hypot(1, scaled)).mean()
    return bool(linear_loss < asinh_loss + log_jacobian - 0.05)


def _fit_asinh_parameters(values: Floats, counts: Ints) -> tuple[float, float]:
    """Return the anchor and knee whose asinh correlates best with the targets' normal scores."""
    from scipy.special import ndtri

    if len(values) < 3:
        return 0.0, _LINEAR_KNEE
    cumulative_counts = counts.cumsum()
    scores = ndtri((cumulative_counts - counts / 2) / cumulative_counts[-1])
    median = values[cumulative_counts.searchsorted(cumulative_counts[-1] / 2)]
    mean_distance = np.average(np.abs(values - median), weights=counts)
    distances = np.abs(values - median)[values != median]
    median_distance = np.quantile(
        distances, 0.5, method="inverted_cdf", weights=counts[values != median]
    )
    knees = [mean_distance * knee for knee in _KNEES]
    # Outliers can make the mean distance far larger than the median distance.
    if 3 * median_distance < knees[-1]:
        knees.append(3 * median_distance)
    max_correlation, best_parameters = -np.inf, (0.0, _LINEAR_KNEE)
    for knee in knees:
        for anchor in (values[0], median, values[-1]):
            moments = np.cov(np.arcsinh((values - anchor) / knee), scores, fweights=counts)
            correlation = moments[0, 1] / np.sqrt(moments[0, 0] * moments[1, 1])
            # Prefer the earlier, more linear candidate unless the correlation rises by 0.002.
            if correlation > max_correlation + 2e-3:
                max_correlation, best_parameters = correlation, (float(anchor), float(knee))
    return best_parameters
