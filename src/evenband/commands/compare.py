"""`evenband compare`: the benchmark, with the table declared as a dataset."""

import re
from typing import Any

from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.datasets.sources import DeclaredTable
from evenband.commands.output import print_table_summary
from evenband.commands.run import run_pipelines
from evenband.errors import EvenbandError

_DEFAULT_METHODS = "auto+q_ctr+cqr+lacp+split"
_DEFAULT_FORECAST_METHODS = "auto+lacp+split+aci+tracked_cqr+lagged_aci"


def compare_table(
    read_options: dict[str, Any],
    methods: str | None,
    alpha: float,
    seeds: int | None,
    time: str | None = None,
    groups: str | None = None,
    upload_models: bool = False,
) -> None:
    """Run the benchmark on a file. With a `time`, each method predicts its later rows."""
    file = DeclaredTable(**read_options, time=time, groups=groups)
    if str(file.path) == "-":
        raise EvenbandError("compare reads its table more than once, so it needs a file, not -.")
    table = file.read_table()
    print_table_summary(table, file.target)
    from evenband.training.settings import choose_training_overrides

    name = re.sub(r"[^a-z0-9]+", "_", file.path.stem.lower()).strip("_")[:60]
    name = name if name[:1].isalpha() and name not in DATASETS else f"table_{name}".strip("_")
    declared = file.model_copy(update={"path": file.path.absolute()}).model_dump(mode="json")
    default_methods = _DEFAULT_FORECAST_METHODS if time else _DEFAULT_METHODS
    parameters = {
        "tables": {name: {key: _escape_interpolation(value) for key, value in declared.items()}},
        "datasets": [name],
        "methods": (methods or default_methods).replace(",", "+"),
        "alpha": alpha,
        "mlflow": {"upload_models": True} if upload_models else {},
        "seeds": seeds or (1 if time else 5),
        "training": choose_training_overrides(round((0.6 if time else 0.4) * len(table.y))),
    }
    run_pipelines(["--pipelines=benchmark"], parameters)


def _escape_interpolation(value: Any) -> Any:
    """Escape ${...} in a column's name, which OmegaConf would resolve as an interpolation."""
    if isinstance(value, list):
        return [*map(_escape_interpolation, value)]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
