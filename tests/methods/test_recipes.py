import numpy as np
import pytest

from evenband.benchmark.datasets.embedded import Skewed
from evenband.benchmark.datasets.splits import SplitSettings, build_replicas, split_table
from evenband.benchmark.recipes import Recipe, describe_recipe
from evenband.conformal.families import LogScaled
from evenband.conformal.monotone import Multiplicative, quadratic
from evenband.errors import EvenbandError
from evenband.methods.builtin import METHODS
from evenband.methods.interface import Setup
from evenband.methods.neural import SplitConformal
from evenband.training.settings import TrainingSettings

MONOTONE = "evenband.conformal.monotone"


def build(base, **parts):
    return Recipe(name="mine", base=base, **parts).build()


def test_parts_are_loaded_by_import_path():
    assert build("q_ctr") is METHODS["q_ctr"]
    assert build("q_ctr", family="evenband.conformal.families.LogScaled").family == LogScaled()
    assert build("q_ctr", rule=None, crossing_penalty=0) == METHODS["cqr"]
    assert build("colombo", phi=f"{MONOTONE}.quadratic", n_outputs=2).phi is quadratic
    linked = build("colombo", phi={"type": f"{MONOTONE}.Multiplicative", "link": "log"})
    assert linked.phi == Multiplicative("log")
    assert build("evenband.methods.neural.SplitConformal") == SplitConformal()
    network = build("cqr", network={"type": "torch.nn.Linear", "bias": False}).network(5, 2)
    assert network.weight.shape == (2, 5) and network.bias is None


@pytest.mark.parametrize(
    ("base", "parts", "message"),
    [
        ("qctr", {}, "not a method.*q_ctr"),
        ("math.pi", {}, "not a method"),
        ("q_ctr", {"los": "a.b"}, "no part los. Its parts: loss, rule"),
        ("full", {"network": "torch.nn.Linear"}, "no part network"),
        ("q_ctr", {"loss": "nowhere.loss"}, "cannot load loss.*No module named 'nowhere'"),
        ("q_ctr", {"n_outputs": 2.5}, "n_outputs must be of type int"),
        ("colombo", {"phi": {"type": f"{MONOTONE}.Multiplicative", "link": "x"}}, "link must"),
    ],
)
def test_an_invalid_recipe_is_an_error_that_names_the_cause(base, parts, message):
    with pytest.raises(EvenbandError, match=message):
        build(base, **parts)


@pytest.mark.slow
def test_the_example_loss_moves_misses_to_the_lower_tail():
    recipe = Recipe(
        name="mine", base="q_ctr", loss={"type": "uneven_costs.UnevenCosts", "ratio": 4}
    )
    assert describe_recipe(recipe) == "q_ctr with loss = uneven_costs.UnevenCosts(ratio=4)."
    distribution = Skewed()
    table = distribution.sample("skewed", 10_000)
    split = split_table(table, 0, SplitSettings())
    setup = Setup(training=TrainingSettings(max_epochs=60, learning_rate=0.003, dropout=0))
    (predictor,) = recipe.build().fit(build_replicas(table, [split]), setup).predictors
    x, y = table.x[split.calibration], table.y[split.calibration]
    model = predictor.calibrate(
        split.scaling.transform_features(x), split.scaling.transform_target(y)
    )
    lower, upper = map(
        split.scaling.inverse_transform_target,
        model.interval(split.scaling.transform_features(x), 0.1),
    )
    assert np.mean(distribution.cdf(distribution.extract_latent(x), lower)) == pytest.approx(
        0.08, abs=0.015
    )
    assert np.mean(1 - distribution.cdf(distribution.extract_latent(x), upper)) == pytest.approx(
        0.02, abs=0.01
    )
