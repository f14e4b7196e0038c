"""Every public name has a numpydoc docstring, with an example that runs."""

import copy
import doctest

import numpy as np
import pytest

import evenband
from evenband import IntervalRegressor

pytestmark = pytest.mark.slow

PUBLIC = {name: getattr(evenband, name) for name in evenband.__all__} | {
    f"IntervalRegressor.{name}": member
    for name, member in vars(IntervalRegressor).items()
    if callable(member) and not name.startswith(("_", "set_"))
}


@pytest.fixture(scope="module")
def fitted(houses):
    x, y = houses.drop(columns=["price", "sold"]).fillna({"area": 500}), houses["price"]
    return x, y, IntervalRegressor().fit(x, y)


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, fitted, tmp_path):
    """The examples take `model` to be fitted on `X` and `y`, and `X_new` to be 100 further rows."""
    x, y, model = fitted
    names = {name: getattr(evenband, name) for name in evenband.__all__} | {
        "np": np,
        "X": x,
        "y": y,
        "X_new": x[:100].assign(area=x["area"][:100] + 0.01),
        "y_new": y[:100],
        "model": copy.copy(model),
        "directory": tmp_path,
    }
    text = PUBLIC[name].__doc__
    example = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert example.examples and ("Parameters\n" in text or name == "EvenbandError")
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed
