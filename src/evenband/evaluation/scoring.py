"""A scorer for scikit-learn's model selection."""

from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from evenband.errors import EvenbandError
from evenband.evaluation.metrics import compute_interval_score
from evenband.features.rows import as_vector


def interval_scorer(estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
    """Return minus the mean interval score, so that greater is better.

    The interval score is the width, plus 2/α times the distance by which a target is missed
    (Gneiting and Raftery 2007). It uses the model's own α, so compare models that share one.

    Parameters
    ----------
    estimator : IntervalRegressor
        A fitted model. It may end a `Pipeline`, or be inside a fitted search.
    X : DataFrame or array of shape (rows, columns)
        Rows that the model has not seen.
    y : array of shape (rows,)
        Their actual values.
    sample_weight : array of shape (rows,), optional
        The weight of each row in the mean.

    Returns
    -------
    float
        The score, in the target's units. It is −inf if an interval is unbounded.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from evenband import IntervalRegressor
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(300, 2))
    >>> y = 5 * X[:, 0] + rng.normal(size=300)
    >>> model = IntervalRegressor("split", estimator=Ridge())
    >>> search = GridSearchCV(model, {"estimator__alpha": [1, 1000]}, scoring=interval_scorer)
    >>> search.fit(X, y).best_params_
    {'estimator__alpha': 1}
    """
    model, X = _unwrap_estimator(estimator, X)
    bounds = model.predict_interval(X)
    y = as_vector(y, bounds.to_numpy(), "y")
    scores = compute_interval_score(
        bounds["lower"].to_numpy(), bounds["upper"].to_numpy(), y, model.alpha
    )
    return -float(np.average(scores, weights=sample_weight))


def _unwrap_estimator(estimator: Any, X: Any) -> tuple[Any, Any]:
    """Return the model inside any pipelines and searches, and X transformed for it."""
    if isinstance(estimator, Pipeline):
        for _, step in estimator.steps[:-1]:
            if step not in (None, "passthrough"):
                X = step.transform(X)
        return _unwrap_estimator(estimator[-1], X)
    if hasattr(estimator, "best_estimator_"):
        return _unwrap_estimator(estimator.best_estimator_, X)
    if not hasattr(estimator, "predict_interval"):
        raise EvenbandError(
            f"interval_scorer needs an IntervalRegressor, or a Pipeline that ends in one, not "
            f"{type(estimator).__name__}."
        )
    return estimator, X
