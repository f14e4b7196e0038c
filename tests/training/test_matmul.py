"""The generated matrix products, against NumPy in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit

from evenband.training import matmul
from evenband.training.matmul import (
    MAX_PANEL_WIDTH,
    multiply,
    multiply_with_activation,
    multiply_with_derivative,
)

pytestmark = pytest.mark.slow

GUARD = 7.0
KEY, DROPOUT = 2**32 - 100, 0.25


@pytest.fixture(scope="module", params=[8, 16])
def run_products(request):
    """A kernel that runs the three products, compiled for one vector width."""

    def run(left, right, outs, panel):
        multiply(left, right, outs[0], panel)
        multiply_with_activation(left, right, outs[1], panel, KEY, DROPOUT)
        multiply_with_derivative(left, right, outs[2], panel, DROPOUT)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "_get_lane_count", lambda context: request.param)
        yield njit("void(f4[:, :], f4[:, :], f4[:, :, :], f4[::1])")(run)


def draw_strided_matrix(rng, shape, is_transposed):
    """Return a view whose surroundings are NaN, so that any use of them reaches the result."""
    padded_shape = (shape[0] + 3, shape[1] + 3)
    padded = np.full(padded_shape, np.nan, "f4", order="F" if is_transposed else "C")
    padded[1:-2, 1:-2] = rng.normal(size=shape)
    return padded[1:-2, 1:-2]


def compute_keep_mask(shape):
    bits = (KEY + np.arange(np.prod(shape))).astype(np.uint32)
    bits = (bits ^ (bits >> 16)) * np.uint32(0x7FEB352D)
    bits = (bits ^ (bits >> 15)) * np.uint32(0x846CA68B)
    return (bits >= DROPOUT * 2**32).reshape(shape)


@given(st.integers(1, 20), st.integers(1, 40), st.integers(1, 70), st.booleans(), st.booleans())
def test_products_equal_numpy_and_write_only_their_output(
    run_products, m, k, n, left_order, right_order
):
    rng = np.random.default_rng([m, k, n])
    left = draw_strided_matrix(rng, (m, k), left_order)
    right = draw_strided_matrix(rng, (k, n), right_order)
    actual = np.full((3, m + 10, n + 40), GUARD, "f4")
    actual[2, 1 : m + 1, 1 : n + 1] = activations = rng.normal(size=(m, n)).clip(0)
    panel = np.full((k + 1) * MAX_PANEL_WIDTH, GUARD, "f4")
    run_products(left, right, actual[:, 1 : m + 1, 1 : n + 1], panel)

    product, expected = left.astype(float) @ right, np.full(actual.shape, GUARD)
    expected[:, 1 : m + 1, 1 : n + 1] = [
        product,
        product.clip(0) * compute_keep_mask((m, n)) / (1 - DROPOUT),
        product * (activations > 0) / (1 - DROPOUT),
    ]
    np.testing.assert_allclose(actual, expected, atol=2e-5)
    assert (panel[k * MAX_PANEL_WIDTH :] == GUARD).all()
