"""Every command that the audit advises runs as it is printed."""

import shlex
from functools import partial

import numpy as np
import pandas as pd
import pytest

from evenband import IntervalRegressor, audit, load
from evenband.commands.app import main

pytestmark = pytest.mark.slow

ROW_COUNT = 300
# Each scenario's verbs, in the order in which they are advised.
EXPECTED_COMMANDS = {
    "label": ["fit"],
    "unbounded": ["fit"],
    "period": ["update", "fit"],
    "overall": ["calibrate", "fit"],
    "level": ["audit", "calibrate", "fit"],
    "wide": ["calibrate"],
    "single value": ["total", "fit"],
}


def make_rows(rng, start):
    x = pd.DataFrame({"day": pd.date_range(start, periods=ROW_COUNT)})
    x["home town"] = rng.choice(["Hull", "Leeds", "York"], ROW_COUNT)
    return x.assign(area=rng.random(ROW_COUNT), price=rng.normal(size=ROW_COUNT))


def make_scenario(rng, name):
    """Return a table with bounds, and the `alpha` and `time` with which to audit it."""
    table, position = make_rows(rng, "2024-01-01"), np.arange(ROW_COUNT)
    half_width = {
        "label": np.where(table["home town"] == "York", 0.3, 2),
        "unbounded": np.where(position < 100, np.inf, 1.3),
        "period": np.where(position < 200, 2, 0.1),
        "overall": 0.7,
        "level": table["price"].abs().quantile(0.8),
        "wide": 3,
        "single value": 0,
    }[name]
    if name == "single value":
        table["price"] = 5.0 * (position % 20 == 0)
    table = table.assign(prediction=0.0, lower=-half_width, upper=half_width)
    if name != "period":
        table = table.drop(columns="day")
    return table, None if name == "level" else 0.2, "day" if name == "period" else None


def fit_earlier_model(rng, time):
    history = make_rows(rng, "2023-01-01")
    columns = ["home town", "area", *filter(None, [time])]
    return IntervalRegressor(alpha=0.2).fit(history[columns], history["price"])


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("models"), np.random.default_rng(1)
    for time in (None, "day"):
        fit_earlier_model(rng, time).save(root / str(time))
    return root


def run_command(arguments, capfd):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    output = capfd.readouterr()
    assert exit_info.value.code == 0, output
    return output.out


@pytest.mark.parametrize("scenario", EXPECTED_COMMANDS)
def test_advised_shell_commands_run(rng, scenario, model_directories, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    table, alpha, time = make_scenario(rng, scenario)
    with pd.ExcelWriter("my book.xlsx") as writer:
        table.head(30).to_excel(writer, sheet_name="draft", index=False)
        table.to_excel(writer, sheet_name="Q4 '24", index=False)
    load(model_directories / str(time)).save("MODEL")
    arguments = ["audit", "my book.xlsx", "--target", "price", "--sheet", "Q4 '24"]
    arguments += ["--alpha", str(alpha)] * bool(alpha) + ["--time", "day"] * bool(time)
    lines = run_command(arguments, capfd).splitlines()

    indices = [i for i, line in enumerate(lines) if line.startswith("  evenband ")]
    commands = [shlex.split(lines[i])[1:] for i in indices]
    assert [command[0] for command in commands] == EXPECTED_COMMANDS[scenario]
    for index, command in zip(indices, commands, strict=True):
        assert "Q4 '24" in command
        assert ("MODEL is the directory" in lines[index - 1]) == ("MODEL" in command)
        # The default method would add seconds to each scenario, and reads the same arguments.
        is_quick = command[0] == "fit" and scenario not in ("label", "period")
        output = run_command(command + ["--method", "split"] * is_quick, capfd)
        if command[0] == "audit":
            assert "for a target of 80%" in output or "against a target of 80%" in output
        if command[0] == "fit":
            model = load("MODEL")
            assert (model.alpha, model.coverage_by) == (
                alpha or 0.1,
                "home town" if scenario == "label" else None,
            )
            assert not {"lower", "upper", "prediction"} & {*model.feature_names_in_}


@pytest.mark.parametrize("scenario", EXPECTED_COMMANDS)
def test_advised_python_calls_run(rng, scenario, model_directories):
    table, alpha, time = make_scenario(rng, scenario)
    y, lower, upper = (table.pop(name) for name in ("price", "lower", "upper"))
    steps = audit(table, y, lower, upper, alpha, time=time).finding.steps
    assert len(steps) == len(EXPECTED_COMMANDS[scenario])
    namespace = {"X": table, "y": y, "lower": lower, "upper": upper, "audit": audit}
    namespace["model"] = load(model_directories / str(time))
    namespace["IntervalRegressor"] = partial(IntervalRegressor, "auto" if time else "split")
    for step, verb in zip(steps, EXPECTED_COMMANDS[scenario], strict=True):
        assert f"{verb}(" in step.command
        result = eval(step.command, namespace)
        if verb == "fit":
            assert result.alpha == (alpha or 0.1) and "prediction" not in result.feature_names_in_


def test_advice_for_an_array_names_a_column_that_fit_accepts(rng):
    x = np.column_stack([rng.random(ROW_COUNT), rng.integers(3, size=ROW_COUNT)])
    y, bound = rng.normal(size=ROW_COUNT), np.where(x[:, 1] == 2, 0.3, 2)
    (step,) = audit(x, y, -bound, bound).finding.steps
    namespace = {"X": x, "y": y, "IntervalRegressor": partial(IntervalRegressor, "split")}
    assert eval(step.command, namespace).coverage_by is not None
