"""Select the best method for each dataset, and rank the methods by unevenness."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evenband.benchmark.scoring import UNEVENNESS_PENALTY, DatasetResults, with_unevenness
from evenband.evaluation.comparison import compare_to_reference

SELECTION_RULE = (
    "The choice is the method with the lowest adjusted score: its interval score, plus "
    f"{UNEVENNESS_PENALTY:.0%} for each point of unevenness above 0, as a mean over the seeds."
)


@dataclass(frozen=True)
class MethodSelection:
    """The method that `SELECTION_RULE` selects on one dataset.

    `differences` has a row for each other method, best first: the `mean` excess of its adjusted
    score in percent, the 95% `margin`, and whether it is significant (`clear`). `best_registrable`
    is the best method whose model can be registered.
    """

    dataset: str
    method: str
    differences: pd.DataFrame
    best_registrable: str | None

    @property
    def ties(self) -> list[str]:
        """The methods that are not significantly worse."""
        is_tied = ~self.differences["clear"] & np.isfinite(self.differences["mean"])
        return list(self.differences.index[is_tied])

    def describe_confidence(self) -> str:
        """Return a sentence that compares the selected method with the runner-up."""
        if self.differences.empty:
            return "There is no other method to compare it with."
        runner_up = [*self.ties, *self.differences.index][0]
        mean, margin = self.differences["mean"][runner_up], self.differences["margin"][runner_up]
        if not np.isfinite(mean):
            return "Sure: every other method gave unbounded intervals."
        text = f"the adjusted score of {runner_up} is {mean:z.1f}% higher"
        if np.isnan(margin):
            return f"Unknown from one seed: {text}."
        text += f" (95% interval {mean - margin:z.1f} to {mean + margin:z.1f})"
        return f"Not sure: {text}." if self.ties else f"Sure: {text}."

    def __str__(self) -> str:
        ties = f", or {_join_names(self.ties, 'or')}" if self.ties else ""
        return f"On {self.dataset}, use {self.method}{ties}. {self.describe_confidence()}"


def select_method(results: DatasetResults) -> MethodSelection | None:
    """Apply `SELECTION_RULE`. Return None if every method failed or gave unbounded intervals."""
    if results.metrics.empty:
        return None
    scores = results.compute_adjusted_scores()
    means = scores.mean().sort_values(kind="stable")
    if not np.isfinite(means.iloc[0]):
        return None
    method = str(means.index[0])
    percentages = 100 * scores[means.index] / (means[method] or 1)
    # A time-ordered table's eighths or series are disjoint, and need no correction for overlap.
    differences = compare_to_reference(
        percentages, method, 0 if results.time_ordered else results.test_share
    )
    best_registrable = next((name for name in means.index if name in results.saved_methods), None)
    return MethodSelection(results.name, method, differences, best_registrable)


@dataclass(frozen=True)
class EvennessRanking:
    """Methods ranked by unevenness, `mad − mad_floor`, averaged over datasets.

    `unevenness_differences` compares each method with `leader`, and `log_score_differences`
    compares its log interval score with that of `best_score_method`.
    """

    unevenness: pd.Series
    unevenness_differences: pd.DataFrame
    best_score_method: str
    log_score_differences: pd.DataFrame
    seed_count: int

    @property
    def leader(self) -> str:
        """The method with the lowest unevenness."""
        return str(self.unevenness.index[0])

    def describe_leader(self) -> str:
        if self.unevenness_differences.empty:
            return f"Only {self.leader} can be ranked, so there is nothing to compare."
        if self.seed_count < 2:
            return (
                f"{self.leader} covered most evenly, but one seed cannot show a clear difference."
            )
        if ties := list(self.unevenness_differences.query("not clear").index):
            return (
                f"{self.leader} covers most evenly on average, with no clear difference from "
                f"{_join_names(ties, 'or')}."
            )
        return f"{self.leader} covers most evenly."

    def describe_unevenness(self) -> str:
        excess = self.unevenness.iloc[0]
        text = (
            f"Across clusters of similar rows, the coverage of {self.leader} strays from the "
            f"target by {abs(excess):.2f} percentage points {'less' if excess < 0 else 'more'} "
            "than chance alone would give."
        )
        if less_even := list(self.unevenness_differences.query("clear").index):
            return f"{text} It is clearly more even than {_join_names(less_even, 'and')}."
        return text

    def describe_interval_score(self) -> str:
        if self.log_score_differences.empty:
            return ""
        if self.leader == self.best_score_method:
            return "It also has the best mean interval score."
        mean, low, high = self.compute_score_excess(self.leader)
        if not np.isfinite(mean):
            return "But some of its intervals are unbounded, so its interval score is infinite."
        text = (
            f"Its interval score is {mean:z.1f}% worse than the best, which is "
            f"{self.best_score_method}'s"
        )
        if np.isnan(low):
            return f"{text}."
        text += f" (95% interval {low:z.1f} to {high:z.1f})"
        if self.log_score_differences["clear"][self.leader]:
            return f"{text}."
        qualifier = ", given how many methods are compared" if low > 0 else ""
        return f"{text}: no clear difference{qualifier}."

    def format_unevenness_excess(self, method: str) -> str:
        mean, margin = self.unevenness_differences[["mean", "margin"]].loc[method]
        return f"{mean:+z.2f}" + ("" if pd.isna(margin) else f" ± {margin:.2f}")

    def format_score_excess(self, method: str) -> str:
        mean, low, high = self.compute_score_excess(method)
        if not np.isfinite(mean):
            return "unbounded"
        return f"{mean:+z.1f}%" + ("" if np.isnan(low) else f" ({low:+z.1f} to {high:+z.1f})")

    def compute_score_excess(self, method: str) -> tuple[float, float, float]:
        """Return the percentage by which its interval score exceeds the best, and 95% bounds."""
        if method == self.best_score_method:
            return 0.0, 0.0, 0.0
        differences = self.log_score_differences
        mean, margin = differences["mean"][method], differences["margin"][method]
        excess, low, high = 100 * np.expm1([mean, mean - margin, mean + margin])
        return excess, low, high


def rank_by_unevenness(results: pd.DataFrame, test_share: float) -> EvennessRanking | None:
    """Rank the methods that have results on every dataset. Return None if there are none."""
    if results.empty:
        return None
    dataset_counts = results.groupby("method")["dataset"].transform("nunique")
    results = results[dataset_counts == results["dataset"].nunique()]
    if results.empty:
        return None
    by_seed = with_unevenness(results).assign(
        log_score=np.log(results["interval_score"].clip(lower=np.finfo(float).tiny)),
    )
    unevenness, log_score = (
        by_seed.pivot_table(column, "seed", "method", sort=False)
        for column in ("unevenness", "log_score")
    )
    ranking = unevenness.mean().sort_values(kind="stable")
    best_score_method = str(log_score.mean().idxmin())
    return EvennessRanking(
        ranking,
        compare_to_reference(unevenness[ranking.index], str(ranking.index[0]), test_share),
        best_score_method,
        compare_to_reference(log_score[ranking.index], best_score_method, test_share),
        len(unevenness),
    )


def _join_names(names: Iterable[str], conjunction: str) -> str:
    *others, last = names
    return f"{', '.join(others)} {conjunction} {last}" if others else last
