"""Probabilities, samples, means, totals, attributions and the scorer, on known distributions."""

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from scipy.stats import norm
from sklearn import config_context
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from evenband import EvenbandError, IntervalRegressor, interval_scorer, load
from evenband.commands.total import write_totals
from evenband.decisions import attribution, shared_errors, totals
from evenband.models.error_summary import ErrorSummary


def band(**options):
    return IntervalRegressor("split", estimator=Ridge(), **options)


def true_law(x):
    return norm(20 + 2 * x["size"], np.where(x["Region"] == "North", 3, 1))


def covered(bounds, truth):
    return np.mean((bounds["lower"].to_numpy() <= truth) & (truth <= bounds["upper"].to_numpy()))


def test_probabilities_and_means_are_near_the_true_ones_in_each_group(by_region, shops):
    x = shops[0][3000:]
    law = true_law(x)
    for probability in (0.05, 0.3, 0.8):
        actual = by_region.predict_exceedance(x, law.isf(probability))
        assert actual.index.equals(x.index)
        assert actual.groupby(x["Region"]).mean().to_numpy() == pytest.approx(probability, abs=0.05)
    assert np.abs(by_region.predict_mean(x) - law.mean()).max() < 0.4


@pytest.mark.parametrize("which", ["by_region", "insurer"])
@pytest.mark.slow
def test_quantiles_probabilities_and_samples_agree(which, request, shops, claims):
    model = request.getfixturevalue(which)
    x = (shops if which == "by_region" else claims)[0][-20:]
    levels = [0.05, 0.5, 0.9, 0.95, 0.99]
    draws = model.sample(x, 2000, random_state=0)
    for level, values in zip(
        levels,
        model.model_.predict(model.model_.pipeline.parse_frame(x)).quantiles(levels).T,
        strict=True,
    ):
        probability = model.predict_exceedance(x, values + 1e-6).to_numpy()
        assert (probability <= 1 - level + 1e-12).all()
        assert (model.predict_exceedance(x, values - 1e-6) > 1 - level).all()
        assert (draws > values[:, None] + 1e-6).mean(axis=1) == pytest.approx(probability, abs=0.04)
    assert np.array_equal(model.sample(x, 3, random_state=1), model.sample(x, 3, random_state=1))
    assert model.predict_exceedance(x, -np.inf).eq(1).all()
    assert model.predict_exceedance(x, np.inf).eq(0).all()


@pytest.mark.slow
def test_the_means_of_claims_add_up_and_zeros_stay_exact(insurer, claims):
    x, _, truth = (each[5000:] for each in claims)
    means = insurer.predict_mean(x)
    assert insurer.predict(x).sum() == 0
    assert means.sum() == pytest.approx(truth.sum(), rel=0.2)
    assert means.min() >= 0 and np.corrcoef(means, truth)[0, 1] > 0.6
    assert (insurer.sample(x, 5, random_state=0) == 0).mean() == pytest.approx(0.9, abs=0.02)


@pytest.mark.slow
def test_totals_of_claims_cover_and_may_be_exactly_zero(insurer, claims):
    x, y, _ = (each[5000:] for each in claims)
    few = insurer.predict_total(x[:500], by=np.arange(500) // 2)
    assert few["lower"].eq(0).all()
    labels = np.arange(4000) // 40
    assert 0.82 <= covered(insurer.predict_total(x, by=labels), np.bincount(labels, y)) <= 0.98


def test_training_targets_sharpen_the_mean_unless_they_differ(rng):
    y, training = rng.exponential(size=1000), rng.exponential(size=3000)
    alone, pooled = ErrorSummary.fit(y, 0 * y), ErrorSummary.fit(y, 0 * y, None, training)
    assert pooled.mean == pytest.approx(np.r_[y, training].mean())
    assert pooled.standard_error == pytest.approx(alone.standard_error / 2, rel=0.1)
    assert ErrorSummary.fit(y, 0 * y, None, training + 1) == alone
    assert ErrorSummary.fit(y, 0 * y, None, np.r_[training, 1e20]) == alone


@pytest.mark.parametrize("code", [1e20, -9.97e36])
def test_a_wild_calibration_target_spoils_no_mean_or_total(shops, code):
    x, y = shops
    actual = [
        band().fit(x[:400], y[:400], X_cal=x[400:600], y_cal=targets).predict_total(x[-100:])
        for targets in (y[400:600], np.r_[code, y[401:600]])
    ]
    assert actual[1].to_numpy() == pytest.approx(actual[0].to_numpy(), rel=0.01)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_totals_follow_the_targets_units(shops, scale):
    x, y = shops[0][:400], (shops[1][:400] - 30) * 1e-3
    plain, scaled = (band().fit(x, each).predict_total(x, by="Region") for each in (y, y * scale))
    assert scaled.to_numpy() / scale == pytest.approx(plain.to_numpy(), rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_everything_keeps_within_the_bounds(rng):
    x = rng.uniform(-1, 2, (600, 1))
    model = band(bounds=(0, 1)).fit(x, (x[:, 0] + rng.normal(0, 0.3, 600)).clip(0, 1))
    x = np.linspace(-5, 6, 60)[:, None]
    for values in (model.predict_mean(x), model.sample(x, 20, random_state=0)):
        assert (np.min(values), np.max(values)) == (0, 1)
    assert model.predict_exceedance(x, 1).eq(0).all()
    actual = model.predict_total(x, by=np.arange(60) // 5)
    assert actual.iloc[0].tolist() == [0, 0, 0] and actual.iloc[-1].tolist() == [5, 5, 5]


@pytest.mark.parametrize("size", [5, 100])
def test_a_total_is_near_that_of_the_true_distributions(by_region, shops, size):
    x = shops[0][3000 : 3000 + size]
    law, actual = true_law(x), by_region.predict_total(x, alpha=0.2).loc["total"]
    assert actual["prediction"] == pytest.approx(by_region.predict_mean(x).sum())
    width = 2 * norm.isf(0.1) * np.sqrt(law.var().sum())
    assert actual["upper"] - actual["lower"] == pytest.approx(1.05 * width, rel=0.12)


@pytest.mark.parametrize("by", [None, "town"])
@pytest.mark.slow
def test_totals_allow_for_the_error_that_rows_share(by):
    """Ten times as many rows are added up as were fitted, so their own noise hardly counts."""
    hits = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = pd.DataFrame({"a": rng.normal(size=3300), "town": rng.choice([*"abcdef"], 3300)})
        y = x["a"] + rng.normal(size=3300)
        actual = band().fit(x[:300], y[:300]).predict_total(x[300:], by=by)
        truth = y[300:].sum() if by is None else y[300:].groupby(x["town"]).sum().to_numpy()
        hits.append(covered(actual, truth))
    assert 0.8 <= np.mean(hits) < 1


def test_totals_allow_for_related_rows(rng):
    people = np.arange(8000) // 8
    x = rng.normal(size=(8000, 1))
    y = x[:, 0] + rng.normal(size=1000)[people] + rng.normal(0, 0.5, 8000)
    model = band().fit(x[:5600], y[:5600], groups=people[:5600])
    actual = model.predict_total(x[5600:], by=people[5600:])
    assert covered(actual, np.bincount(people, y)[700:]) == pytest.approx(0.9, abs=0.06)


def test_the_rows_of_a_new_label_share_its_error(rng):
    town = np.arange(6000) % 100
    x = pd.DataFrame({"town": [f"town {i}" for i in town], "a": rng.normal(size=6000)})
    y, old = x["a"].to_numpy() + rng.normal(0, 3, 100)[town] + rng.normal(size=6000), town < 40
    actual = band().fit(x[old], y[old]).predict_total(x[~old], by=town[~old])
    assert covered(actual, np.bincount(town, y)[40:]) >= 0.8


@pytest.mark.slow
def test_totals_of_forecasts_allow_for_errors_that_run_together():
    """Four shops share a shock that fades by a fifth each day. The totals are for a week."""
    day, hits, stretch = np.arange(1312) // 4, [], []
    x = pd.DataFrame({"day": pd.to_datetime(day, unit="D"), "shop": [*"abcd"] * 328})
    old, week = day < 300, (day[day >= 300] - 300) // 7
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = 50 + lfilter([0.6], [1, -0.8], rng.normal(size=328))[day] + rng.normal(0, 0.5, 1312)
        model = band().fit(x[old], y[old])
        actual, each = model.predict_total(x[~old], by=week), model.predict_interval(x[~old])
        hits.append(covered(actual, np.bincount(week, y[~old])))
        independent = np.sqrt(np.bincount(week, (each["upper"] - each["lower"]) ** 2))
        stretch.append(np.mean((actual["upper"] - actual["lower"]) / independent))
    # The true standard deviation of a week's total is 3.7 times that of independent rows.
    assert np.mean(hits) >= 0.8 and np.mean(stretch) == pytest.approx(3.7, rel=0.2)
    attributions, points = model.explain(x[-3:], of="prediction"), model.predict(x[-3:])
    assert np.allclose(attributions.attrs["usual"] + attributions.sum(axis=1), points)


@pytest.mark.slow
def test_totals_of_forecasts_allow_for_a_shock_that_large_series_feel_most():
    """Counts in forty shops of very unequal size, all moved by one factor each month."""
    months = pd.date_range("2010", periods=80, freq="MS").repeat(40)
    x = pd.DataFrame({"month": months, "shop": [f"shop {i}" for i in range(40)] * 80})
    ratios = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        sizes = rng.lognormal(4, 1.5, 40)
        y = rng.poisson(np.outer(rng.lognormal(0, 0.04, 80), sizes)).ravel()
        actual = band().fit(x[:-40], y[:-40]).predict_total(x[-40:]).iloc[0]
        true_width = 2 * norm.ppf(0.95) * np.sqrt((0.04 * sizes.sum()) ** 2 + sizes.sum())
        ratios.append((actual["upper"] - actual["lower"]) / true_width)
    assert 0.95 < np.mean(ratios) < 1.5


def test_cross_conformal_models_give_means_and_totals(shops):
    x, y = shops
    model = band(cv=3).fit(x[:600], y[:600])
    assert np.abs(model.predict_mean(x[-500:]) - true_law(x[-500:]).mean()).mean() < 0.3
    labels = np.arange(2000) // 10
    actual = model.predict_total(x[-2000:], by=labels)
    assert covered(actual, np.bincount(labels, y[-2000:])) == pytest.approx(0.9, abs=0.06)


def test_pair_products_match_a_plain_loop(rng):
    codes, series, periods = (rng.integers(0, n, 60) for n in (2, 3, 12))
    values = rng.normal(size=60)
    expected = np.zeros((2, len(shared_errors._LAGS), 60))
    for i, j in zip(*np.nonzero((codes == codes[:, None]) & ~np.eye(60, dtype=bool)), strict=True):
        band_of_lags = shared_errors._LAGS.searchsorted(abs(periods[i] - periods[j]))
        expected[int(series[i] != series[j]), band_of_lags, i] += values[i] * values[j]
    assert shared_errors._compute_pair_products(codes, series, periods, values) == pytest.approx(
        expected, abs=1e-9
    )


def test_a_groups_total_depends_on_its_own_rows_alone(by_region, shops, monkeypatch):
    x = shops[0][3000:3040].assign(team=["Red", "red ", "Blue", None] * 10)
    actual = by_region.predict_total(x, by="team")
    assert actual.index[:2].tolist() == ["Blue", "Red"] and pd.isna(actual.index[2])
    alone = by_region.predict_total(x[x["team"] == "Blue"][::-1])
    assert alone.to_numpy() == pytest.approx(actual[:1].to_numpy())
    both = by_region.predict_total(x, by=["Region", "team"])
    assert both["prediction"].sum() == pytest.approx(actual["prediction"].sum())
    monkeypatch.setattr(totals, "_MAX_BATCH_ROWS", 20)
    assert by_region.predict_total(x, by="team").to_numpy() == pytest.approx(actual.to_numpy())
    one = by_region.predict_total(x[:1])[["lower", "upper"]]
    assert one.to_numpy() == pytest.approx(by_region.predict_interval(x[:1]).to_numpy())


def test_a_group_that_calibration_never_saw_has_no_bounded_total_or_attributions(by_region, shops):
    x = shops[0][:4].assign(Region=["West", "North", "South", "South"])
    with pytest.warns(UserWarning, match="unbounded"):
        actual = by_region.predict_total(x, by=[1, 1, 2, 2])
    assert np.isinf(actual["upper"]).tolist() == [True, False]
    assert attribution.describe_attributions(by_region.explain(x))[0] == "unbounded"


@pytest.mark.parametrize("method", ["auto", "band"])
@pytest.mark.slow
def test_attributions_name_the_column_of_the_noise_and_that_of_the_mean(method, by_region, shops):
    x, y = shops
    model = by_region if method == "band" else IntervalRegressor().fit(x[:1000], y[:1000])
    x = x[-30:]
    widths, points = model.explain(x), model.explain(x, of="prediction")
    assert widths.index.equals(x.index) and list(widths) == ["size", "Region", "junk"]
    assert widths.abs().idxmax(axis=1).eq("Region").all()
    assert (widths["Region"] > 0).equals(x["Region"] == "North")
    assert points["size"].to_numpy() == pytest.approx(2 * (x["size"].to_numpy() - 5), abs=1.2)
    assert points[["Region", "junk"]].abs().mean().max() < 0.3

    bounds = model.predict_interval(x)
    for attributions, whole in (
        (widths, bounds["upper"] - bounds["lower"]),
        (points, model.predict(x)),
    ):
        assert np.allclose(attributions.attrs["usual"] + attributions.sum(axis=1), whole)
    assert np.allclose(model.explain(x[7:8]), widths[7:8], atol=1e-5)
    for sentence, region in zip(
        attribution.describe_attributions(widths), x["Region"], strict=True
    ):
        assert (
            "wider than usual: Region +" if region == "North" else "usual: Region -"
        ) in sentence
    of_prediction, of_width = attribution.describe_importance(model.model_)
    assert "prediction depends most on size" in of_prediction and "most on Region" in of_width


@pytest.mark.slow
def test_attributions_take_every_kind_of_column_and_a_method_with_no_distribution(houses):
    x, y = houses.drop(columns="price"), houses["price"]
    model = IntervalRegressor("full").fit(x, y)
    attributions = model.explain(x[:20], of="prediction")
    assert np.allclose(
        attributions.attrs["usual"] + attributions.sum(axis=1), model.predict(x[:20])
    )
    assert attributions.abs().mean().idxmax() == "area"
    for call in (model.predict_mean, model.predict_total, model.sample):
        with pytest.raises(EvenbandError, match="auto, split, lacp, mondrian"):
            call(x)


def test_a_band_of_one_width_has_no_reason_for_it(shops):
    x, y = shops[0][["size", "junk"]].to_numpy(), shops[1]
    model = band().fit(x, y)
    assert set(attribution.describe_attributions(model.explain(x[:5]))) == {
        "about as wide as usual"
    }
    assert attribution.describe_importance(model.model_) == [
        "The prediction depends most on x0 (100%)."
    ]


def test_a_saved_model_gives_the_same_answers_and_the_command_its_totals(
    by_region, shops, tmp_path
):
    x = shops[0][-50:]
    by_region.save(tmp_path / "model")
    opened = load(tmp_path / "model")
    for name in ("predict_mean", "predict_total", "explain"):
        assert getattr(opened, name)(x).equals(getattr(by_region, name)(x))
    x.to_csv(tmp_path / "new.csv", index=False)
    reading, out = {"path": tmp_path / "new.csv"}, tmp_path / "totals.csv"
    write_totals(tmp_path / "model", [], reading, ["region"], 0.2, "", out)
    expected = by_region.predict_total(x, by="Region", alpha=0.2).reset_index()
    pd.testing.assert_frame_equal(pd.read_csv(out), expected)


def test_no_rows_give_no_answers(shops):
    model, x = band().fit(*shops), shops[0][:0]
    assert model.predict_mean(x).empty and model.predict_exceedance(x, 1).empty
    assert model.sample(x, 3).shape == model.explain(x).shape == (0, 3)
    assert model.predict_total(x, by="Region").empty
    assert model.predict_total(x).to_numpy().tolist() == [[0, 0, 0]]


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda model, x: model.predict_exceedance(x, [1, 2]), "each of the 5 rows"),
        (lambda model, x: model.predict_exceedance(x, np.nan), "missing"),
        (lambda model, x: model.predict_exceedance(x, "dear"), "not a number"),
        (lambda model, x: model.sample(x, 0), "1 or more"),
        (lambda model, x: model.predict_total(x, by="town"), "no column 'town'"),
        (lambda model, x: model.predict_total(x, by=np.arange(4)), "each of the 5 rows"),
        (lambda model, x: model.predict_total(x, alpha=2), "between 0 and 1"),
        (lambda model, x: model.explain(x, of="mode"), "'width', 'prediction' or 'mean'"),
    ],
)
def test_bad_input_is_an_error(by_region, shops, call, complaint):
    with pytest.raises(EvenbandError, match=complaint):
        call(by_region, shops[0][:5])


@pytest.mark.parametrize("routing", [False, True])
def test_the_scorer_works_in_searches_and_through_pipelines(shops, routing):
    x, y = shops[0][["size", "junk"]][:600], shops[1][:600]
    pipeline = make_pipeline(StandardScaler(), "passthrough", make_pipeline(band(alpha=0.2)))
    grid = {"pipeline__intervalregressor__estimator": [DummyRegressor(), Ridge()]}
    with config_context(enable_metadata_routing=routing):
        search = GridSearchCV(pipeline, grid, scoring=interval_scorer, cv=2).fit(x, y)
        plain = cross_val_score(band(alpha=0.2), x, y, scoring=interval_scorer, cv=2)
    assert search.best_index_ == 1 and search.best_score_ == pytest.approx(plain.mean(), rel=0.01)
    assert interval_scorer(search, x, y) == search.score(x, y)

    model = band(alpha=0.2).fit(x, y)
    lower, upper = model.predict_interval(x).to_numpy().T
    penalty = 10 * np.abs(y - y.clip(lower, upper))
    assert interval_scorer(model, x, y) == pytest.approx(-np.mean(upper - lower + penalty))
    with pytest.raises(EvenbandError, match="not Ridge"):
        interval_scorer(Ridge().fit(x, y), x, y)
