import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evenband.conformal.families import compute_closed_interval
from evenband.conformal.histogram import (
    LEVELS,
    Histogram,
    compute_cumulative_mass,
    find_shortest_window,
)

PERCENTILES = np.arange(1, 100) / 100
seeds = st.integers(0, 2**32)


def as_outputs(quantiles, uniforms):
    return torch.from_numpy(np.vstack([np.tile(quantiles[:, None], len(uniforms)), uniforms]))


def search_exhaustively(mass, required_mass, outer, inner=None):
    windows = [
        (last - first, mass[last + 1] - mass[first], first, last)
        for first in range(outer[0], outer[1] + 1)
        for last in range(first, outer[1] + 1)
        if mass[last + 1] - mass[first] >= required_mass
        and (inner is None or (first <= inner[0] and last >= inner[1]))
    ]
    return min(windows)[2:] if windows else outer


@given(seeds, st.floats(0.01, 0.99))
@pytest.mark.slow
def test_each_window_equals_a_brute_force_search(seed, required_mass):
    rng = np.random.default_rng(seed)
    mass = np.r_[0, rng.dirichlet(np.full(25, 0.6)).cumsum()]
    window = tuple(np.sort(rng.integers(25, size=2)))
    assert find_shortest_window(mass, required_mass, window, (0, 24)) == search_exhaustively(
        mass, required_mass, (0, 24), window
    )
    assert find_shortest_window(mass, required_mass, window[::-1], window) == search_exhaustively(
        mass, required_mass, window
    )


@pytest.mark.slow
def test_the_whole_sequence_equals_a_brute_force_search(rng):
    quantiles, edges = np.sort(rng.gamma(2.0, size=99)).clip(0, 10), np.linspace(0, 10, 21)
    mass = compute_cumulative_mass(quantiles, edges)
    windows = {900: search_exhaustively(mass, 0.9, (0, 19))}
    for level in range(901, LEVELS):
        windows[level] = search_exhaustively(mass, level / LEVELS, (0, 19), windows[level - 1])
    for level in range(899, 0, -1):
        windows[level] = search_exhaustively(mass, level / LEVELS, windows[level + 1])
    # A uniform of 1e9 never drops a bin.
    outputs = as_outputs(quantiles, np.full(len(windows), 1e9))
    lower, upper = Histogram(0, 10, 0.1, bins=20).bounds(outputs, torch.tensor(list(windows)))
    first, last = np.transpose(list(windows.values()))
    np.testing.assert_array_equal([lower, upper], [edges[first], edges[last + 1]])


def test_the_histogram_interpolates_the_quantiles(rng):
    quantiles, edges = np.sort(rng.random(99)), np.linspace(0, 1, 1001)
    expected = np.interp(edges, np.r_[0, quantiles, 1], np.r_[0, PERCENTILES, 1])
    mass = compute_cumulative_mass(quantiles, edges)
    np.testing.assert_allclose(mass, expected, atol=1e-3)
    assert np.diff(mass).min() > 0 and mass[-1] == pytest.approx(1)


def test_exponential_quantiles_give_zero_to_log_ten():
    outputs = as_outputs(-np.log(1 - PERCENTILES), np.array([0.01, 0.5, 0.99]))
    lower, upper = compute_closed_interval(Histogram(0, 20, 0.1), outputs, np.array(900.0))
    np.testing.assert_allclose([lower, upper], [[0] * 3, [np.log(10)] * 3], atol=20 / 1000)


def test_randomising_gives_the_exact_mass_on_average():
    quantiles, edges = -np.log(1 - PERCENTILES), np.linspace(0, 8, 11)
    outputs = as_outputs(quantiles, (np.arange(1000) + 0.5) / 1000)
    bounds = Histogram(0, 8, 0.1, bins=10).bounds(outputs, torch.tensor(900))
    lower, upper = np.interp(np.array(bounds), edges, compute_cumulative_mass(quantiles, edges))
    assert len(set(upper)) == 2
    assert np.mean(upper - lower) == pytest.approx(0.9, abs=1e-3)


@pytest.mark.slow
@given(seeds, st.sampled_from([0.0, 0.5, 0.95]))
def test_sets_are_nested_and_the_score_is_the_first_that_contains_y(seed, zero_fraction):
    rng = np.random.default_rng(seed)
    quantiles = rng.exponential(size=99) * (rng.random(99) >= zero_fraction)
    family = Histogram(0, 6, 0.1, bins=40)
    outputs = as_outputs(quantiles, np.full(1001, rng.random()))
    lower, upper = compute_closed_interval(family, outputs, np.arange(1001.0))
    assert (np.diff(lower) <= 0).all() and (np.diff(upper) >= 0).all()
    assert (lower[-1], upper[-1]) == (-np.inf, np.inf)
    for y in (0.0, -0.1, 6.0, 7.0, *rng.uniform(0, 6, size=4)):
        score = family.score(outputs[:, :1], torch.tensor([y], dtype=torch.float64))
        assert score == np.argmax((lower <= y) & (y <= upper))


def test_a_constant_target_gives_a_zero_width_interval():
    family, outputs = Histogram(2, 2, 0.1), as_outputs(np.zeros(99), np.array([0.99]))
    score = family.score(outputs, torch.tensor([2.0], dtype=torch.float64)).numpy()
    np.testing.assert_allclose(compute_closed_interval(family, outputs, score), 2)
