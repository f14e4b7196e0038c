"""Regression prediction intervals that cover evenly."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from evenband.errors import EvenbandError

if TYPE_CHECKING:
    from evenband.estimator import IntervalRegressor, load
    from evenband.evaluation.auditing.audit import audit
    from evenband.evaluation.scoring import interval_scorer

__all__ = ["EvenbandError", "IntervalRegressor", "audit", "interval_scorer", "load"]

_MODULES = {
    "IntervalRegressor": "estimator",
    "load": "estimator",
    "audit": "evaluation.auditing.audit",
    "interval_scorer": "evaluation.scoring",
}


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `import evenband` loads no heavy library."""
    if name not in _MODULES:
        raise AttributeError(f"module 'evenband' has no attribute {name!r}")
    return getattr(import_module(f"evenband.{_MODULES[name]}"), name)
