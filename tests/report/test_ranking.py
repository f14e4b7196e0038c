import re
from dataclasses import MISSING, fields
from io import BytesIO

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from evenband.benchmark.records import Failure
from evenband.benchmark.report.figures import plot_ranking
from evenband.benchmark.report.page import (
    METRICS,
    build_metric_table,
    find_unconverged_methods,
    format_summary,
)
from evenband.benchmark.report.ranking import rank_by_unevenness, select_method
from evenband.benchmark.scoring import DatasetResults
from evenband.methods.builtin import METHODS
from evenband.reporting.style import get_colour

METRIC = {metric.column: metric for metric in METRICS}


def make_metrics(seeds=10, dataset="toy", **methods):
    """Each method is (mad, interval score), under noise that the seeds share and their own."""
    rng = np.random.default_rng(0)
    shared = rng.normal(size=seeds)
    return pd.concat(
        pd.DataFrame(
            {
                "dataset": dataset,
                "method": name,
                "seed": range(seeds),
                "mad": mad + shared + 0.1 * np.roll(shared, i + 1),
                "mad_floor": 4 + shared,
                "coverage": 90.0,
                "width": score,
                "interval_score": score * np.exp(0.002 * np.roll(shared, i + 1)),
            }
        )
        for i, (name, (mad, score)) in enumerate(methods.items())
    ).reset_index(drop=True)


def make_results(metrics, saved_methods=(), by_eighth=None):
    values = {
        field.name: None for field in fields(DatasetResults) if field.default_factory is MISSING
    }
    values |= {"name": "toy", "test_share": 0.2, "metrics": metrics, "saved_methods": saved_methods}
    return DatasetResults(**values | {"by_eighth": pd.DataFrame(by_eighth)})


def select(metrics, **options):
    return select_method(make_results(metrics, **options))


def test_the_most_even_method_is_not_chosen_at_a_far_worse_score():
    selection = select(
        make_metrics(even=(4, 1.66), narrow=(5, 1)), saved_methods=("even", "narrow")
    )
    assert (selection.method, selection.best_registrable, selection.ties) == (
        "narrow",
        "narrow",
        [],
    )
    assert str(selection).startswith("On toy, use narrow. Sure: the adjusted score of even is 58.")


def test_evenness_decides_between_similar_scores_and_a_close_method_ties():
    selection = select(make_metrics(uneven=(8, 1), even=(5, 1.05), close=(5.01, 1.05)))
    assert (selection.method, selection.ties) == ("even", ["close"])
    assert selection.describe_confidence().startswith("Not sure")


def test_best_registrable_skips_peers():
    selection = select(make_metrics(peer=(5, 1), b=(5, 3), a=(5, 2)), saved_methods=("a", "b"))
    assert (selection.method, selection.best_registrable) == ("peer", "a")


def test_selection_with_one_seed_one_method_or_unbounded_scores():
    assert (
        select(make_metrics(1, a=(5, 1), b=(5, 2)))
        .describe_confidence()
        .startswith("Unknown from one seed")
    )
    assert "no other method" in select(make_metrics(a=(5, 1))).describe_confidence()
    assert select(make_metrics(a=(5, np.inf), b=(5, 2))).ties == []
    assert select(make_metrics(a=(5, np.inf))) is None and select(pd.DataFrame()) is None


def test_seeds_that_share_their_test_rows_are_no_evidence():
    metrics = make_metrics(a=(4, 1), b=(4, 1.1))
    scores_by_method = {"a": [1] * 8, "b": [0.4, 1.8] * 4}
    by_eighth = pd.DataFrame(
        {"method": name, "seed": seed, "eighth": i, "interval_score": score}
        for name, scores in scores_by_method.items()
        for seed in range(10)
        for i, score in enumerate(scores)
    )
    assert select(metrics).ties == [] and select(metrics, by_eighth=by_eighth).ties == ["b"]


def test_ranking_reports_the_leaders_interval_score():
    ranking = rank_by_unevenness(make_metrics(narrow=(7, 1.0), even=(5, 1.2)), 0.2)
    assert ranking.describe_leader() == "even covers most evenly."
    assert ranking.describe_interval_score().startswith(
        "Its interval score is 20.0% worse than the best, which is narrow's"
    )
    assert "no clear difference" not in ranking.describe_interval_score()


def test_a_lead_within_the_noise_is_no_clear_difference():
    ranking = rank_by_unevenness(make_metrics(a=(5, 1.0001), b=(5.01, 1), c=(8, 1.5)), 0.2)
    assert ranking.describe_leader().endswith("no clear difference from b.")
    assert ranking.describe_unevenness().endswith("clearly more even than c.")
    assert ranking.describe_interval_score().endswith("no clear difference.")


def test_ranking_with_one_seed_or_one_method():
    assert (
        "one seed cannot"
        in rank_by_unevenness(make_metrics(1, a=(5, 1), b=(9, 2)), 0.2).describe_leader()
    )
    assert "nothing to compare" in rank_by_unevenness(make_metrics(a=(5, 1)), 0.2).describe_leader()
    assert rank_by_unevenness(pd.DataFrame(), 0.2) is None


def test_a_method_that_failed_somewhere_is_not_ranked():
    metrics = pd.concat(
        [make_metrics(a=(5, 1), b=(6, 1)), make_metrics(dataset="hard", b=(9, 1))],
        ignore_index=True,
    )
    assert list(rank_by_unevenness(metrics, 0.2).unevenness.index) == ["b"]
    rows = build_metric_table(metrics, METRIC["mad"], ["a", "b", "c"], [Failure("hard", "a", "")])
    assert [cell.is_best for cell in rows["toy"]] == [False, True, False, False]
    assert [rows["hard"][i].text for i in (1, 3)] == ["failed", "–"]


@pytest.mark.slow
def test_unbounded_intervals_are_labelled():
    table = make_metrics(wide=(5, np.inf), fine=(6, 1))
    ranking = rank_by_unevenness(table, 0.2)
    assert "unbounded" in ranking.describe_interval_score() and ranking.best_score_method == "fine"
    assert (
        build_metric_table(table, METRIC["interval_score"], ["wide"])["toy"][0].text == "unbounded"
    )
    assert plot_ranking(ranking).wide.startswith(b"\x89PNG")


def test_method_colours_are_unique():
    names = [*METHODS, "mine", "yours"]
    assert len({get_colour(name) for name in names}) == len(names)


def test_methods_that_reach_the_epoch_limit_are_reported():
    table = make_metrics(3, slow=(5, 1), quick=(5, 1)).assign(epochs=[300, 290, 100, 300, 50, 40])
    assert find_unconverged_methods(table, 300) == {"toy": ["slow"]}


@pytest.mark.parametrize("seed", range(5))
def test_stated_difference_equals_the_ratio_of_the_adjusted_score_column(seed):
    rng = np.random.default_rng(seed)
    methods = {name: (rng.uniform(3, 12), rng.uniform(1, 2)) for name in "abc"}
    metrics = make_metrics(**methods)
    results = make_results(metrics)
    scores = {method: float(cells[0]) for method, cells in format_summary(results).items()}
    penalty = 1 + 0.05 * (metrics["mad"] - metrics["mad_floor"]).clip(0)
    expected = (metrics["interval_score"] * penalty).groupby(metrics["method"]).mean()
    assert scores == pytest.approx(expected.to_dict(), abs=1e-3)
    selection = select_method(results)
    assert selection.method == next(iter(scores)) == expected.idxmin()
    runner_up, percent = re.search(r"score of (\w) is ([\d.]+)%", str(selection)).groups()
    ratio = scores[runner_up] / scores[selection.method]
    assert float(percent) == pytest.approx(100 * (ratio - 1), abs=0.2)


def test_no_number_is_formatted_as_negative_zero():
    metrics = make_metrics(3, a=(4, 1), b=(4, 1)).assign(
        mad=lambda rows: rows["mad_floor"] - 1e-4,
        ert=-1e-4,
        interval_score=[1, 1, 1, 1.0001, 0.9999, 1.0001],
    )
    results, ranking = make_results(metrics), rank_by_unevenness(metrics, 0.2)
    texts = [
        select_method(results),
        format_summary(results),
        build_metric_table(metrics, METRIC["ert"], ["a"]),
        ranking.format_score_excess("b"),
    ]
    for text in map(str, texts):
        assert "0.0" in text and not re.search(r"-0\.0+\b", text), text


@pytest.mark.slow
def test_narrow_layout_stacks_the_panels():
    image = plot_ranking(rank_by_unevenness(make_metrics(a=(5, 1), b=(6, 2)), 0.2))
    wide, narrow = (Image.open(BytesIO(png)) for png in image)
    assert narrow.width <= 600 < wide.width
    assert narrow.height == pytest.approx(2 * wide.height, abs=2)
