import pytest

from evenband.methods.auto.fitting import first_stage


@pytest.fixture(scope="module")
def small_base_model():
    """Fit `auto` without its slow learners. Forecasts do not depend on that model."""
    fit_learners, slow_names = (
        first_stage._fit_learners,
        ["network", "kernel", "neighbours", "forest"],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            first_stage,
            "_fit_learners",
            lambda x, z, folds, without: fit_learners(x, z, folds, [*without, *slow_names]),
        )
        yield
