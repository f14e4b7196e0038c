import numpy as np

from evenband.features.effects import estimate_label_effects


def test_effects_are_estimated_although_other_columns_matter_more(rng):
    first, second, x = (
        rng.integers(200, size=3000),
        rng.integers(50, size=3000),
        rng.normal(size=3000),
    )
    truth = rng.normal(size=200)
    y = truth[first] + 3 * rng.normal(size=50)[second] + 5 * np.sin(x) + 0.1 * rng.normal(size=3000)
    (effects, out_of_fold), _ = estimate_label_effects([first, second], [x], y, np.arange(3000) % 5)
    # The labels' plain means correlate about 0.65 with the truth.
    assert (
        np.corrcoef(effects, truth)[0, 1] > 0.98
        and np.corrcoef(out_of_fold, truth[first])[0, 1] > 0.98
    )


def test_no_row_sees_its_own_target_even_through_nested_labels(rng):
    codes, y = rng.integers(1500, size=3000), rng.normal(size=3000)
    for _, out_of_fold in estimate_label_effects([codes, codes // 3], [], y, np.arange(3000) % 5):
        assert abs(np.corrcoef(out_of_fold, y)[0, 1]) < 0.06


def test_a_constant_target_has_no_effects(rng):
    ((effects, out_of_fold),) = estimate_label_effects(
        [np.arange(40) % 10], [], np.ones(40), np.arange(40) % 3
    )
    assert not effects.any() and not out_of_fold.any()
