import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ttest_1samp
from statsmodels.stats.multitest import multipletests

from evenband.evaluation.comparison import adjust_holm, compute_paired_difference


def test_the_correction_widens_the_plain_t_test(rng):
    differences = rng.normal(0.5, size=12)
    plain = ttest_1samp(differences, 0)
    uncorrected, corrected = (
        compute_paired_difference(differences, fraction) for fraction in (0, 0.2)
    )
    assert uncorrected.p_value == pytest.approx(plain.pvalue)
    assert uncorrected.mean + uncorrected.margin == pytest.approx(plain.confidence_interval().high)
    assert corrected.margin == pytest.approx(uncorrected.margin * np.sqrt(1 + 12 / 4))


@pytest.mark.parametrize("differences", [[3.0], [0.0, 0, 0], [1, np.inf]])
def test_one_seed_or_identical_methods_are_no_evidence(differences):
    assert compute_paired_difference(np.array(differences), 0.2).p_value == 1


@settings(max_examples=10)
@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
@pytest.mark.slow
def test_holm_equals_statsmodels(p_values):
    with np.errstate(divide="ignore"):
        expected = multipletests(p_values, method="holm")[1]
    np.testing.assert_allclose(adjust_holm(np.array(p_values)), expected)
