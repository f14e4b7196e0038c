"""`IntervalRegressor`: the scikit-learn interface, which the commands and the server also use."""

import copy
import threading
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from functools import wraps
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.utils import Tags, check_random_state, column_or_1d

from evenband.arrays import Floats
from evenband.composition import fit_model, recalibrate_model
from evenband.conformal.rank import compute_coverage_range, get_min_calibration_size, require_scores
from evenband.decisions import (
    attribution,
    forecasts,
    intervals,
    means,
    multi_target,
    probabilities,
    shift,
    totals,
)
from evenband.decisions.answers import compute_answers, split_levels
from evenband.decisions.diagnostics import describe_novelty
from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.rows import as_rows, as_vector
from evenband.forecasting.model import ForecastModel, parse_rows, update_model
from evenband.forecasting.periods.transactions import sum_transactions
from evenband.io.limits import FIT_LIMIT
from evenband.io.names import format_names
from evenband.models.dataset import Dataset
from evenband.models.fitting import ModelFitter
from evenband.models.interface import IntervalModel, predict_points, replace_options
from evenband.models.multi_target import MultiTargetModel
from evenband.models.options import Options, parse_excluded_periods
from evenband.persistence.directory import load_model, save_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BOUNDS = pd.Index(["lower", "upper"])
_SUFFICIENT_CALIBRATION_ROWS = 1000
_CALIBRATION_OPTIONS = ("alpha", "coverage_by", "bounds", "seed")
# A lock cannot be pickled or copied, so it is not an attribute of its estimator.
_LOCKS: WeakKeyDictionary[object, threading.RLock] = WeakKeyDictionary()

Method = TypeVar("Method", bound=Callable[..., Any])


def _for_each_target(method: Method) -> Method:
    """With several targets, put each one's result under its name in the columns."""

    @wraps(method)
    def call(self: "IntervalRegressor", *args: Any, **kwargs: Any) -> Any:
        if not isinstance(model := self._get_model(), MultiTargetModel):
            return method(self, *args, **kwargs)
        results = [method(each, *args, **kwargs) for each in self.estimators_]
        return pd.concat(results, axis=1, keys=model.names)

    return cast(Method, call)


class IntervalRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Prediction intervals that hold the target for 1 − `alpha` of new rows.

    X may be a DataFrame or an array, with text, categories, booleans, dates and missing values.

    Parameters
    ----------
    method : str or method object, default="auto"
        The name of a method in docs/methods.md, or a method of your own.
    alpha : float, default=0.1
        The fraction of rows that intervals may miss.
    estimator : regressor, optional
        Your own model. It joins `auto`'s learners, and `split`, `lacp`, `mondrian`, and the
        `colombo` and `ctr` methods put intervals around it. It is cloned and fitted, unless it is
        wrapped in `FrozenEstimator`.
    preprocessor : transformer, optional
        It is fitted on the training rows only. Supervised steps belong here: in an outer `Pipeline`
        they would see the calibration rows.
    coverage_by : str, int or list of them, optional
        Columns of X. The guarantee then holds for each value of each column. A numeric column with
        over 24 values is cut at its training quartiles.
    bounds : tuple, optional
        The target's known range, such as (0, None).
    time : str, int or False, optional
        The column of dates or numbers that orders the rows. By default the time is detected: in a
        column of dates or periods, in the index, or in columns such as year and month.
        Rows that are later than the training rows get a forecast. False ignores order.
    series : str or list of str, optional
        The columns that tell apart many series in one table. They are inferred where possible.
    pretrained : bool or str, default False
        Add Chronos-2, or the Chronos model with this name or directory, to a forecast's experts.
    freq : str, optional
        Sum the rows, as transactions, into periods of a pandas frequency such as "D", "W" or "M".
        Each is dated by its start. An incomplete last period waits until `update` completes it.
    absent_periods : {"zero", "missing"}, optional
        What a period with no row means. By default it is zero for sums, and for counts that are
        never 0.
    holidays : str, optional
        The country, such as "US" or "DE-BY", whose holidays a forecast learns the effects of.
    exclude_periods : list of tuple, optional
        Ranges of time to leave out, such as [("2020-03", "2020-06")]. Both ends are included.
    cv : int, optional
        The number of folds for cross-conformal prediction, in which every row trains and
        calibrates. It suits small tables, and guarantees only about 1 − 2 `alpha`.
    decimal : {".", ","}, optional
        The decimal mark of numbers that are given as text.
    dates : {"dmy", "mdy"}, optional
        The order of dates that are given as text, where the cells do not show it.
    training : dict, optional
        Changes to the networks' settings, such as {"max_epochs": 100}.
    device : str, default="cpu"
        Where torch trains the network methods.
    random_state : int, RandomState or None, default=0
        The seed of every split and weight.

    Attributes
    ----------
    n_calibration_ : int
        The number of calibration rows. The rows of one group count once, and a weighted row counts
        as its fraction of the maximum weight.
    columns_ : DataFrame
        The inferred kind of each column.
    backtest_ : DataFrame
        With a time column, how forecasts of the latest history covered, period by period.
    estimators_ : list of IntervalRegressor
        With several targets, the model of each by itself.
    n_features_in_ : int
        The number of columns that it reads.
    feature_names_in_ : ndarray of str
        Their names, if X had names.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = IntervalRegressor().fit(X[:400], y[:400])
    >>> model.predict_interval(X[400:]).shape
    (42, 2)
    """

    def __init__(
        self,
        method: Any = "auto",
        alpha: float = 0.1,
        *,
        estimator: Any = None,
        preprocessor: Any = None,
        coverage_by: str | int | Sequence[str | int] | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        time: str | int | Literal[False] | None = None,
        series: str | Sequence[str | int] | None = None,
        pretrained: bool | str = False,
        freq: str | None = None,
        absent_periods: Literal["zero", "missing"] | None = None,
        holidays: str | None = None,
        exclude_periods: Sequence[tuple[Any, Any] | str] | None = None,
        cv: int | None = None,
        decimal: Literal[".", ","] | None = None,
        dates: Literal["dmy", "mdy"] | None = None,
        training: dict[str, Any] | None = None,
        device: str = "cpu",
        random_state: Any = 0,
    ) -> None:
        self.method = method
        self.alpha = alpha
        self.estimator = estimator
        self.preprocessor = preprocessor
        self.coverage_by = coverage_by
        self.bounds = bounds
        self.time = time
        self.series = series
        self.pretrained = pretrained
        self.freq = freq
        self.absent_periods = absent_periods
        self.holidays = holidays
        self.exclude_periods = exclude_periods
        self.cv = cv
        self.decimal = decimal
        self.dates = dates
        self.training = training
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_cal: Any = None,
        y_cal: Any = None,
        groups: Any = None,
        groups_cal: Any = None,
        sample_weight_cal: Any = None,
    ) -> Self:
        """Train the method, and calibrate it on a fifth to a quarter of the rows, held out.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The table, without its target.
        y : array of shape (rows,) or (rows, targets)
            The target. With several, `predict_interval` gives a box that contains them all.
        sample_weight, sample_weight_cal : array of shape (rows,), optional
            How much of the population each row of X, or of X_cal, represents. Coverage and means
            then hold for that population. Only ratios matter, and zero excludes a row.
        X_cal, y_cal : optional
            Your own calibration rows. All of X then trains.
        groups, groups_cal : array of shape (rows,), optional
            Rows with the same value are related, and stay on one side of every split.

        Returns
        -------
        IntervalRegressor
            This model, fitted.

        Examples
        --------
        >>> IntervalRegressor("full").fit(X, y).n_calibration_
        99
        """
        if y is None:
            raise EvenbandError("fit requires y to be passed, but the target y is None.")
        options, rows = self._make_options(y), as_rows(X)
        if multi_target.has_several_targets(y):
            template = clone(self).set_params(random_state=options.seed)
            targets = multi_target.split_targets(y)
            holdout = {} if y_cal is None else multi_target.split_targets(y_cal, list(targets))
            shared = {"X_cal": X_cal, "groups": groups, "groups_cal": groups_cal}
            shared |= {"sample_weight": sample_weight, "sample_weight_cal": sample_weight_cal}
            models = [
                template.fit(rows, column, y_cal=holdout.get(name), **shared).model_
                for name, column in targets.items()
            ]
            self.model_: IntervalModel = MultiTargetModel(tuple(targets), tuple(models))
            return self
        intervals.warn_of_large_alpha(options.alpha)
        if np.asarray(y).shape[1:] == (1,):
            # scikit-learn's estimators warn of a target that is a column.
            column_or_1d(y, warn=True)
        transactions = None
        if options.freq is not None:
            if any(each is not None for each in (X_cal, groups, sample_weight)):
                raise EvenbandError("freq sums the rows, so leave out X_cal, groups and weights.")
            options, rows, y, transactions = sum_transactions(options, rows, y)
        FIT_LIMIT.check_shape(*rows.shape)
        fitter = self._make_fitter(options, rows)
        dataset = Dataset.parse(fitter.pipeline, rows, y, groups, sample_weight=sample_weight)
        calibration = None
        if any(value is not None for value in (X_cal, y_cal, groups_cal, sample_weight_cal)):
            if X_cal is None or y_cal is None or (groups is None) != (groups_cal is None):
                raise EvenbandError("X_cal and y_cal go together, and so do groups and groups_cal.")
            if sample_weight is not None and sample_weight_cal is None:
                raise EvenbandError("With sample_weight, X_cal requires sample_weight_cal.")
            calibration = Dataset.parse(
                fitter.pipeline, X_cal, y_cal, groups_cal, "_cal", sample_weight_cal
            )
            require_scores(len(calibration), self.alpha)
            if groups is not None and not self._is_frozen_band(options):
                _require_disjoint(groups, groups_cal)
        self.model_ = fit_model(fitter, dataset, calibration, transactions)
        return self

    def calibrate(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Replace the calibration rows with others that the model has not seen, without training.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The new calibration rows.
        y : array of shape (rows,)
            Their targets.
        sample_weight : array of shape (rows,), optional
            How much of the population each row represents.
        groups : array of shape (rows,), optional
            Rows with the same value are related. A model that was fitted with groups needs them.

        Returns
        -------
        IntervalRegressor
            This model, calibrated.

        Examples
        --------
        >>> model.calibrate(X_new, y_new).n_calibration_
        100
        """
        options, rows = self._make_options(y), as_rows(X)
        with _LOCKS.setdefault(self, threading.RLock()):
            if isinstance(getattr(self, "model_", None), MultiTargetModel):
                return self._map_targets(
                    y, lambda each, y: each.calibrate(rows, y, sample_weight, groups=groups)
                )
            is_fitted = hasattr(self, "model_") and self.model_.pipeline.estimator is self.estimator
            if self._is_frozen_band(options) and not is_fitted:
                # Calibration alone fits no forecast, so it must not require a time.
                fitter = self._make_fitter(options, rows, infers_time=False)
                dataset = Dataset.parse(fitter.pipeline, rows, y, groups, "", sample_weight)
                model = fitter.wrap_frozen(dataset)
            else:
                changes = {name: getattr(options, name) for name in _CALIBRATION_OPTIONS}
                model = replace_options(self._get_model(), **changes)
                dataset = Dataset.parse(model.pipeline, rows, y, groups, "", sample_weight)
                _warn_of_fewer_rows(self.n_calibration_, len(dataset), self.alpha)
            self.model_ = recalibrate_model(model, dataset)
        return self

    def update(self, X: Any, y: Any) -> Self:
        """Update the model with new actuals, without training again.

        The level and each tail then follow them. Rows may be late, in any order, or given twice.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows. If it also has the `lower` and `upper` that they were given, each actual is
            judged against those, and otherwise against the interval that the model gives now.
        y : array of shape (rows,)
            Their targets. NaN stands for one that has not arrived yet.

        Returns
        -------
        IntervalRegressor
            This model, updated.

        Examples
        --------
        >>> model.update(X_new, y_new) is model
        True
        """
        with _LOCKS.setdefault(self, threading.RLock()):
            if isinstance(self._get_model(), MultiTargetModel):
                return self._map_targets(y, lambda each, y: each.update(X, y))
            self.model_ = update_model(self._get_current_model(), as_rows(X), y)
        return self

    @property
    def n_calibration_(self) -> int:
        return self._get_model().calibration_sizes[None]

    @property
    def estimators_(self) -> list[Self]:
        if not isinstance(model := self._get_model(), MultiTargetModel):
            raise AttributeError("The model has one target, so there is no estimators_.")
        estimators = [copy.copy(self) for _ in model.models]
        for estimator, target_model in zip(estimators, model.models, strict=True):
            estimator.model_ = target_model
        return estimators

    @property
    def n_features_in_(self) -> int:
        pipeline = self._get_model().pipeline
        source = pipeline.time_source
        return len(pipeline.dtype_kinds if source is None else source.table_columns)

    @property
    def feature_names_in_(self) -> NDArray[np.object_]:
        pipeline = self._get_model().pipeline
        source = pipeline.time_source
        names = pipeline.column_labels if source is None else source.table_columns
        if not names or not all(isinstance(name, str) for name in names):
            raise AttributeError("X had no column names, so there is no feature_names_in_.")
        return np.array(names, dtype=object)

    @property
    def columns_(self) -> pd.DataFrame:
        return self._get_model().pipeline.describe_columns()

    @property
    def backtest_(self) -> pd.DataFrame:
        model = self._get_model()
        if not isinstance(model, ForecastModel) or model.forecast.backtest is None:
            raise AttributeError("The model has no time column, so it has no backtest.")
        return model.forecast.backtest.copy()

    def predict(self, X: Any) -> Floats:
        """Return the point prediction: `auto`'s median, or the midpoint where a method has none.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to predict. A DataFrame's columns are matched by name.

        Returns
        -------
        ndarray of shape (rows,), or (rows, targets)

        Examples
        --------
        >>> model.predict(X_new).shape
        (100,)
        """
        model, frame = self._parse(X, allow_several_targets=True)
        if isinstance(model, MultiTargetModel):
            return multi_target.predict_target_points(model, frame)
        return predict_points(model, frame)

    def predict_interval(
        self, X: Any, alpha: float | Sequence[float] | None = None
    ) -> pd.DataFrame:
        """Return each row's interval.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to predict. A DataFrame's columns are matched by name.
        alpha : float or list of float, optional
            Other levels than the model's own. A smaller one gives a wider interval.

        Returns
        -------
        DataFrame
            The columns `lower` and `upper`, on X's index. For a list of levels, those two columns
            are under each level. With several targets, those are under each target.

        Examples
        --------
        >>> list(model.predict_interval(X_new))
        ['lower', 'upper']
        >>> model.predict_interval(X_new, [0.1, 0.5])[0.5].shape
        (100, 2)
        """
        model, frame = self._parse(X, allow_several_targets=True)
        if isinstance(model, MultiTargetModel):
            return multi_target.predict_boxes(model, frame, self.alpha if alpha is None else alpha)
        alphas = np.ravel(self.alpha if alpha is None else alpha).tolist()
        values, columns = intervals.predict_columns(model, frame, alphas), _BOUNDS.view()
        if np.ndim(np.asarray(alpha)) > 0:
            columns = pd.MultiIndex.from_product([alphas, _BOUNDS], names=["alpha", None])
        return pd.DataFrame(values, frame.index, columns, copy=False)

    def forecast(
        self, horizon: int, X_future: Any = None, quantiles: Sequence[float] | str = ()
    ) -> pd.DataFrame:
        """Forecast each series for the periods after the model's latest actual.

        Parameters
        ----------
        horizon : int
            The number of periods.
        X_future : DataFrame, optional
            Future values of covariates, matched on the time and series columns that it has.
            Columns that are constant in a series need none. Any other covariate that it lacks is
            treated as known only in the past.
        quantiles : list of float, optional
            Adds a column such as `q0.95` for each level.

        Returns
        -------
        DataFrame
            The series columns, the time, `prediction`, `lower` and `upper`. A series that has
            ended has no rows. A warning and `attrs["ended"]` list those. Several targets are
            stacked, with a column `target`, and each has its own interval.

        Examples
        --------
        >>> import pandas as pd
        >>> days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=100)})
        >>> list(IntervalRegressor().fit(days, np.arange(100) % 7).forecast(8))
        ['day', 'prediction', 'lower', 'upper']
        """
        model = self._get_model()
        future = forecasts.prepare_future_rows(model, horizon, X_future)
        return forecasts.compute_forecast(model, future, self.alpha, quantiles)

    def make_future_frame(self, horizon: int, X_future: Any = None) -> pd.DataFrame:
        """Return the rows that `forecast` predicts, to fill in or to pass to any `predict_*`.

        Parameters
        ----------
        horizon : int
            The number of periods.
        X_future : DataFrame, optional
            Future values of covariates, as in `forecast`. Without it they are missing.

        Returns
        -------
        DataFrame
            A row for each series and period, with the columns that the model reads.

        Examples
        --------
        >>> import pandas as pd
        >>> days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=100)})
        >>> IntervalRegressor().fit(days, np.arange(100) % 7).make_future_frame(1)
                 day
        0 2024-04-10
        """
        model = self._get_model()
        return forecasts.restore_rows(
            model, forecasts.prepare_future_rows(model, horizon, X_future)
        )

    def plot_forecast(self, horizon: int, X_future: Any = None, series: Any = None) -> "Figure":
        """Draw the history and a fan of intervals, for the total and the largest series.

        Parameters
        ----------
        horizon : int
            The number of periods.
        X_future : DataFrame, optional
            Future values of covariates, as in `forecast`.
        series : label or list of labels, optional
            The series to draw instead. With several series columns, a label is a tuple.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> import pandas as pd
        >>> days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=100)})
        >>> figure = IntervalRegressor().fit(days, np.arange(100) % 7).plot_forecast(8)
        >>> figure.savefig(directory / "forecast.png")
        """
        # The plotting libraries are slow to import.
        from evenband.reporting.forecast_data import ForecastData
        from evenband.reporting.forecast_figures import plot_forecast

        model = self._get_model()
        future = forecasts.prepare_future_rows(model, horizon, X_future)
        return plot_forecast(ForecastData(model, future, self.alpha), series)

    @_for_each_target
    def predict_quantiles(self, X: Any, levels: float | Sequence[float]) -> pd.DataFrame:
        """Return quantiles of each row's target. They never cross.

        A quantile at a level q of a half or more is an upper bound that holds with probability at
        least q. One below a half is a lower bound that holds with probability at least 1 − q.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to predict.
        levels : float or list of float
            Levels between 0 and 1.

        Returns
        -------
        DataFrame
            A column for each level, on X's index.

        Examples
        --------
        >>> list(model.predict_quantiles(X_new, [0.05, 0.5, 0.95]))
        [0.05, 0.5, 0.95]
        """
        model, frame = self._parse(X)
        columns = intervals.parse_levels(model, levels)
        return pd.DataFrame(
            intervals.predict_columns(model, frame, (), columns), frame.index, columns
        )

    def predict_exceedance(self, X: Any, threshold: Any) -> pd.Series:
        """Return the probability for each row that its target is above a value.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to predict.
        threshold : float or array of shape (rows,)
            One value for all the rows, or one for each.

        Returns
        -------
        Series
            P(y > threshold), on X's index. It agrees with `predict_quantiles`.

        Examples
        --------
        >>> model.predict_exceedance(X_new, 1e9).unique()
        array([0.])
        """
        model, frame = self._parse(X)
        thresholds = np.full(len(frame), threshold) if np.ndim(threshold) == 0 else threshold
        thresholds = as_vector(thresholds, frame, "The threshold", infinite=True)
        intervals.check_request(model, frame, [model.options.alpha])
        values = probabilities.predict_exceedance(model, frame, thresholds)
        return pd.Series(values, frame.index, name="p_over")

    @_for_each_target
    def predict_mean(self, X: Any) -> pd.Series:
        """Return each row's calibrated mean. Add these up, not the medians that `predict` gives.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to predict.

        Returns
        -------
        Series
            The means, on X's index.

        Examples
        --------
        >>> model.predict_mean(X_new).shape
        (100,)
        """
        model, frame = self._parse(X)
        return pd.Series(means.predict_means(model, frame), frame.index, name="mean")

    @_for_each_target
    def predict_total(
        self,
        X: Any,
        by: Any = None,
        alpha: float | None = None,
        quantiles: Sequence[float] | str = (),
    ) -> pd.DataFrame:
        """Return the sum of the target over the rows, with an interval that is not guaranteed.

        The interval allows for errors that rows share. docs/decisions.md measures its coverage.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to add up.
        by : str, list of str or array of shape (rows,), optional
            Columns of X, or a label for each row. Each group then gets its own total.
        alpha : float, optional
            Another level than the model's own.
        quantiles : list of float, optional
            Levels such as 0.95. Each adds a column such as `q0.95`.

        Returns
        -------
        DataFrame
            The columns `prediction`, `lower` and `upper`, with a row for each group.

        Examples
        --------
        >>> model.predict_total(X_new, by=["a", "b"] * 50).index.tolist()
        ['a', 'b']
        """
        rows, level = as_rows(X), self.alpha if alpha is None else alpha
        model, frame = self._parse(rows)
        intervals.check_request(model, frame, [level])
        if model.pipeline.time_source is not None:
            rows = model.pipeline.time_source.expose_index(rows)
        quantiles = split_levels(quantiles)
        levels = intervals.parse_levels(model, quantiles) if np.size(quantiles) else []
        return totals.predict_totals(model, rows, frame, by, level, levels)

    def sample(self, X: Any, n_samples: int = 1, random_state: Any = None) -> Floats:
        """Return random draws from each row's calibrated distribution.

        Forecasts of regular series are drawn jointly, and other rows independently. For a sum use
        `predict_total`, which allows for shared errors.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to predict.
        n_samples : int, default 1
            The number of draws for each row.
        random_state : int or Generator, optional
            The seed of the draws.

        Returns
        -------
        ndarray of shape (rows, n_samples)

        Examples
        --------
        >>> model.sample(X_new, 1000, random_state=0).shape
        (100, 1000)
        """
        return probabilities.draw_samples(*self._parse(X), n_samples, random_state)

    @_for_each_target
    def explain(self, X: Any, of: str = "width") -> pd.DataFrame:
        """Attribute to each column how far each row's interval width is from the baseline.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to explain. Each takes up to a few hundred predictions.
        of : {"width", "prediction", "mean"}, default "width"
            What to explain.

        Returns
        -------
        DataFrame
            A column for each one that the model uses, in the target's units. A row's attributions
            sum to its width, prediction or mean, less `attrs["usual"]`.

        Examples
        --------
        >>> values = model.explain(X_new[:1], of="prediction")
        >>> total = values.attrs["usual"] + values.sum(axis=1)
        >>> bool(np.allclose(total, model.predict(X_new[:1])))
        True
        """
        return attribution.explain(*self._parse(X), of, self.alpha)

    def unfamiliar(self, X: Any) -> "pd.Series[str]":
        """Describe how each row differs from the training rows.

        Intervals are widened for a new label, an unexpected missing value, and a number a
        little outside its training range. Nothing can cover a number that is far outside it.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            The rows to look at.

        Returns
        -------
        Series of str
            On X's index. It is empty where the row is familiar.

        Examples
        --------
        >>> model.unfamiliar(X_new.assign(area=None)).iloc[0]
        'area is empty'
        """
        model, frame = self._parse(X, allow_several_targets=True)
        return pd.Series(describe_novelty(model, frame), frame.index, dtype="str", name="notes")

    def detect_shift(self, X: Any) -> shift.ShiftResult:
        """Test whether a batch of rows differs from the calibration rows.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, columns)
            At least 20 rows. It needs no targets, so it cannot see a change in the target alone.

        Returns
        -------
        ShiftResult
            `is_shifted`, `p_value`, a classifier's `auc`, and the `columns` that differ.

        Examples
        --------
        >>> model.detect_shift(X_new.assign(area=X_new["area"] / 10)).columns
        ['area']
        """
        return shift.detect_shift(*self._parse(X, allow_several_targets=True))

    def answer(
        self,
        cells: pd.DataFrame,
        spelling: ParseOptions | None = None,
        alpha: float | None = None,
        *,
        quantiles: Sequence[float] | str = (),
        over: float | str | None = None,
        mean: bool = False,
        notes: bool = False,
        explain: bool = False,
    ) -> pd.DataFrame:
        """Return the columns that `evenband predict` and a served model add to some rows.

        Parameters
        ----------
        cells : DataFrame
            The rows of a file or a request.
        spelling : Spelling, optional
            What that file shows of its decimal mark and its dates.
        alpha : float, optional
            Another level than the model's own.
        quantiles : list of float, or text such as "0.5,0.95"
            Adds a column such as `q0.95` for each level.
        over : float or str, optional
            Adds `p_over`, the probability that the target is above this value, or this column's.
        mean, notes, explain : bool
            Add `mean`; `notes`, on how the row is unfamiliar; and `why`, on its interval's width.

        Returns
        -------
        DataFrame
            `prediction`, `lower`, `upper` and the columns that were asked for.

        Examples
        --------
        >>> list(model.answer(X_new, quantiles=[0.95]))
        ['prediction', 'lower', 'upper', 'q0.95']
        """
        model, level = self._get_model(), self.alpha if alpha is None else alpha
        return compute_answers(model, cells, spelling, level, quantiles, over, mean, notes, explain)

    def save(self, path: str | PathLike[str]) -> None:
        """Write a directory that `evenband.load` opens.

        The directory holds a sample of the table's rows, so share it only as you would the table.

        Parameters
        ----------
        path : str or path
            The directory. It replaces only an earlier model.

        Examples
        --------
        >>> model.save(directory / "model")
        """
        save_model(self._get_current_model(), Path(path))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.target_tags.multi_output = True
        return tags

    def _make_options(self, y: Any) -> Options:
        if isinstance(self.method, str):
            method = self.method.strip().lower()
        elif hasattr(self.method, "fit"):
            method = type(self.method).__name__
        else:
            raise EvenbandError(f"method must be a name or a method object, not {self.method!r}.")
        seed = self.random_state
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        target = getattr(y, "name", None)
        return Options(
            method=method,
            alpha=self.alpha,
            coverage_by=self.coverage_by,
            bounds=self.bounds,
            training=self.training,
            device=str(self.device),
            seed=int(seed),
            time=self.time,
            series=self.series,
            pretrained=self.pretrained,
            freq=self.freq,
            absent_periods=self.absent_periods,
            holidays=self.holidays,
            exclude_periods=parse_excluded_periods(self.exclude_periods),
            cv=self.cv,
            decimal=self.decimal,
            dates=self.dates,
            target=target if isinstance(target, str) else None,
        )

    def _is_frozen_band(self, options: Options) -> bool:
        """Return whether nothing is trained: the method is `split`, around a frozen estimator."""
        return options.method == "split" and isinstance(self.estimator, FrozenEstimator)

    def _get_model(self) -> IntervalModel:
        if not hasattr(self, "model_"):
            raise NotFittedError(
                "This IntervalRegressor is not fitted yet. Call fit. To calibrate a model that is "
                "already fitted, use method='split' and estimator=FrozenEstimator(model)."
            )
        return self.model_

    def _get_current_model(self) -> IntervalModel:
        """Return the fitted model with the current `alpha`, which `set_params` may have changed."""
        model = self._get_model()
        return (
            model if model.options.alpha == self.alpha else replace_options(model, alpha=self.alpha)
        )

    def _make_fitter(self, options: Options, rows: Any, infers_time: bool = True) -> ModelFitter:
        method = None if isinstance(self.method, str) else self.method
        return ModelFitter.create(
            options, rows, method, self.estimator, self.preprocessor, infers_time
        )

    def _map_targets(self, y: Any, change: Callable[[Self, Any], Self]) -> Self:
        """Apply `change` to each target's estimator and column of y, or on an error to none."""
        model = cast(MultiTargetModel, self.model_)
        pairs = zip(
            self.estimators_, multi_target.split_targets(y, model.names).values(), strict=True
        )
        self.model_ = MultiTargetModel(model.names, tuple(change(*pair).model_ for pair in pairs))
        return self

    def _parse(
        self, X: Any, allow_several_targets: bool = False
    ) -> tuple[IntervalModel, pd.DataFrame]:
        """Return the fitted model, read once in case of a concurrent update, and the parsed X."""
        model = self._get_model()
        if isinstance(model, MultiTargetModel) and not allow_several_targets:
            raise EvenbandError(
                f"This method takes one target, and the model has {len(model.names)}. Call it on "
                "one of estimators_."
            )
        return model, parse_rows(model, as_rows(X))


def load(path: str | PathLike[str], trusted: Collection[Any] = ()) -> IntervalRegressor:
    """Open a saved model.

    Parameters
    ----------
    path : str or path
        The directory that `IntervalRegressor.save` or `evenband fit` wrote.
    trusted : list, optional
        Your own classes and functions in the model, or their import paths.

    Returns
    -------
    IntervalRegressor
        The model, fitted.

    Examples
    --------
    >>> model.save(directory / "model")
    >>> load(directory / "model").n_calibration_
    99
    """
    model = load_model(Path(path), trusted)
    parameters = {field.name: getattr(model.options, field.name) for field in fields(Options)}
    del parameters["target"]
    regressor = IntervalRegressor(
        random_state=parameters.pop("seed"),
        estimator=model.pipeline.estimator,
        preprocessor=model.pipeline.preprocessor,
        **parameters,
    )
    regressor.model_ = model
    return regressor


def _require_disjoint(groups: Any, groups_cal: Any) -> None:
    if shared := {*np.ravel(groups).tolist()} & {*np.ravel(groups_cal).tolist()}:
        raise EvenbandError(
            f"groups and groups_cal must be disjoint; both contain {format_names([*shared], 3)}."
        )


def _warn_of_fewer_rows(previous_count: int, count: int, alpha: float) -> None:
    if (
        get_min_calibration_size(alpha)
        <= count
        < min(previous_count / 2, _SUFFICIENT_CALIBRATION_ROWS)
    ):
        old, new = (
            "{:.0%} to {:.0%}".format(*compute_coverage_range(rows, alpha))
            for rows in (previous_count, count)
        )
        warnings.warn(
            f"calibrate replaces {previous_count:,} calibration rows with {count:,}, so the likely "
            "coverage "
            f"goes from {old} to {new}. To add rows to what the model knows, use update.",
            stacklevel=3,
        )
