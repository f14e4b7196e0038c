"""Derives an audit's verdict, headline and next steps from its measurements."""

import math
from dataclasses import dataclass
from typing import Literal

from evenband.evaluation.auditing.counts import MIN_ROWS, compute_tolerance
from evenband.evaluation.auditing.measurements import MIN_EVENNESS_ROWS, Measurements
from evenband.evaluation.auditing.remedies import (
    Step,
    advise_audit,
    advise_fit,
    advise_model_action,
)
from evenband.evaluation.auditing.shortfalls import Failure, Segment, Shortfall

Verdict = Literal["trust", "do not trust", "too few rows"]

_COMMON_LEVELS = (50, 80, 95, 99)
_MAX_UNBOUNDED_FRACTION = 0.05
MAX_HEADLINE_SHORTFALLS = 3
_SIDE_DESCRIPTIONS = {
    "above": "mostly because the actual value was above the upper bound",
    "below": "mostly because the actual value was below the lower bound",
    "both": "with misses on both sides",
}
_REFIT_ADVICE = "Fit a model whose widths follow each row's noise."


@dataclass(frozen=True)
class Finding:
    """An audit's conclusion.

    Attributes
    ----------
    verdict : {"trust", "do not trust", "too few rows"}
    headline : the verdict and its grounds, as text.
    steps : what to do next. Any step after the first is an alternative.
    shortfalls : the segments and periods that the verdict rests on, the best supported first.
    columns : the label columns among them, in the same order.
    is_uneven : whether coverage fails for some kinds of row, rather than overall or in time.
    """

    verdict: Verdict
    headline: str
    steps: list[Step]
    shortfalls: tuple[Shortfall, ...] = ()
    columns: tuple[str, ...] = ()
    is_uneven: bool = False


def select_finding(result: Measurements) -> Finding:
    """Return the most specific finding that the measurements support."""
    return (
        _check_unbounded(result)
        or _check_severe_shortfalls(result)
        or _check_assumed_level(result)
        or _check_period(result)
        or _check_overall_coverage(result)
        or _check_predictable_misses(result)
        or _check_sample_size(result)
        or _build_trust_finding(result)
    )


def _format_rejection(result: Measurements, grounds: str) -> str:
    return f"Do not trust these {result.bounds_name}{grounds}."


def _check_unbounded(result: Measurements) -> Finding | None:
    if result.unbounded <= _MAX_UNBOUNDED_FRACTION * result.rows:
        return None
    grounds = f": {result.unbounded:,} of {result.rows:,} are unbounded, and say nothing"
    if result.bounded.rows >= MIN_ROWS:
        grounds += f". The others cover {result.bounded.coverage:.0f}%"
    advice = (
        "An interval is unbounded when too few rows calibrated it, or its group. Calibrate on "
        "more rows, or fit a model without a guarantee for each group."
    )
    steps = advise_fit(result.source, advice)
    return Finding("do not trust", _format_rejection(result, grounds), steps)


def _check_severe_shortfalls(result: Measurements) -> Finding | None:
    shortfalls = result.ranking.shortfalls[: result.ranking.severe_count]
    return _build_shortfall_finding(result, shortfalls) if shortfalls else None


def _check_period(result: Measurements) -> Finding | None:
    return None if result.failure is None else _build_shortfall_finding(result, [result.failure])


def _build_shortfall_finding(result: Measurements, shortfalls: list[Shortfall]) -> Finding:
    first, *others = map(_describe_shortfall, shortfalls[:MAX_HEADLINE_SHORTFALLS])
    headline = _format_rejection(result, first)
    headline += "".join(f" Nor{' overall' * (text[0] == ':')}{text}." for text in others)
    if (unnamed_count := len(shortfalls) - MAX_HEADLINE_SHORTFALLS) > 0:
        headline += f" They also fail in {unnamed_count:,} more."
    remainder = result.ranking.remainder
    if result.ranking.severe_count and remainder.rows >= MIN_ROWS:
        headline += f" They cover {remainder.coverage:.0f}% of the other rows"
        relation = "also short of the" if remainder.is_below_target(result.target) else "for a"
        headline += f", {relation} target of {result.target:g}%."

    segments = [each for each in shortfalls if isinstance(each, Segment)]
    columns = tuple(dict.fromkeys(filter(None, (each.label_column for each in segments))))
    if isinstance(shortfalls[0], Failure):
        advice = "Give the model these actuals, and each later batch, so that it follows them."
        if all(each.until is not None for each in result.failures):
            advice = "They did better after that. Give the model its actuals as they arrive."
        steps = advise_model_action(result.source, advice, "update")
    elif columns:
        combinable = tuple(name for name in columns if name in result.source.combinable_columns)
        advised = combinable if columns[0] in combinable else columns[:1]
        advice = f"Fit a model with a guarantee for each value of {' and of '.join(advised)}."
        steps = advise_fit(result.source, advice, advised)
    else:
        steps = advise_fit(result.source, _REFIT_ADVICE)
    return Finding("do not trust", headline, steps, tuple(shortfalls), columns, bool(segments))


def _describe_shortfall(shortfall: Shortfall) -> str:
    """Return the clause that follows "Do not trust these intervals"."""
    side = _SIDE_DESCRIPTIONS[shortfall.count.side]
    figures = f"{shortfall.coverage:.0f}% of {shortfall.rows:,} rows, {side}"
    if isinstance(shortfall, Segment):
        return f" where {shortfall.description}: there they cover {figures}"
    scope = f" where {shortfall.series}" if shortfall.series else ""
    verb = "have covered" if shortfall.until is None else "covered"
    return f"{scope}: {shortfall.describe_period()} they {verb} {figures}"


def _infer_level(result: Measurements) -> int | None:
    """Return a common level that fits the coverage, if the assumed target clearly does not."""
    coverage, (low, high) = result.bounded.coverage, result.bounded.coverage_range
    if result.source.alpha is not None or low <= result.target <= high:
        return None
    level = min(_COMMON_LEVELS, key=lambda level: abs(level - coverage))
    is_close = abs(level - coverage) <= min(3, (100 - level) / 4) or low <= level <= high
    return level if is_close and abs(level - coverage) < abs(result.target - coverage) else None


def _advise_level(result: Measurements, level: int) -> list[Step]:
    advice = f"If they were made for {level}%, audit them at that level."
    return advise_audit(result.source, advice, (100 - level) / 100)


def _check_assumed_level(result: Measurements) -> Finding | None:
    count, level = result.bounded, _infer_level(result)
    has_change = result.failure is not None and result.failure.rows < count.rows
    if level is None or has_change or not count.is_below_target(result.target):
        return None
    grounds = (
        f" at the assumed {result.target:g}%: they cover {count.coverage:.0f}%, as "
        f"{result.bounds_name} made for {level}% would"
    )
    steps = _advise_level(result, level)
    steps += advise_model_action(result.source, "Otherwise calibrate them again.", "calibrate")
    return Finding("do not trust", _format_rejection(result, grounds), steps)


def _check_overall_coverage(result: Measurements) -> Finding | None:
    count = result.bounded
    if not count.is_below_target(result.target):
        return None
    side = _SIDE_DESCRIPTIONS[count.side]
    grounds = f": they cover {count.coverage:.0f}%, not {result.target:g}%, {side}"
    advice = "Calibrate the model on these rows, and audit it on others."
    steps = advise_model_action(result.source, advice, "calibrate")
    return Finding("do not trust", _format_rejection(result, grounds), steps)


def _check_predictable_misses(result: Measurements) -> Finding | None:
    if result.metrics.get("evenness_rows", 0) < MIN_EVENNESS_ROWS:
        return None
    threshold = max(result.evenness_margin, compute_tolerance(result.target) / 2)
    if result.metrics["under_ert"] <= threshold:
        return None
    grounds = " for every kind of row: a model of the misses can tell which rows they will fail"
    steps = advise_fit(result.source, _REFIT_ADVICE)
    return Finding("do not trust", _format_rejection(result, grounds), steps, is_uneven=True)


def _check_sample_size(result: Measurements) -> Finding | None:
    count, target, tolerance = result.bounded, result.target, compute_tolerance(result.target)
    low, high = count.coverage_range
    if low >= target - tolerance:
        return None
    # The sample size at which intervals on target pass with probability 0.9.
    required_rows = 3.3**2 * target * (100 - target) / tolerance**2 * count.dispersion
    required_rows = math.ceil(max(required_rows, 2 * count.rows) / 100) * 100
    headline = (
        f"Too few rows to tell: {count.hits:,} of {count.rows:,} are covered, so the true "
        f"coverage may be anywhere from {low:.0f}% to {high:.0f}%."
    )
    step = Step(f"Audit again when you have about {required_rows:,} rows.")
    return Finding("too few rows", headline, [step])


def _build_trust_finding(result: Measurements) -> Finding:
    count, name, source = result.bounded, result.bounds_name, result.source
    if result.single_value_notice:
        headline = (
            f"These intervals cover {count.coverage:.1f}%, but nearly all are a single value, so "
            "they say little."
        )
        advice = "Ask for a high quantile of each row, or for the total over many rows."
        return Finding("trust", headline, advise_model_action(source, advice, "total"))
    headline = (
        f"Trust these {name}: they cover {count.coverage:.1f}%, for a target of {result.target:g}%."
    )
    if level := _infer_level(result):
        headline += f" That is what {name} made for {level}% would cover."
        return Finding("trust", headline, _advise_level(result, level))
    if result.segments:
        headline += f" They cover a little less where {result.segments[0]}."
    if count.coverage_range[0] > result.target + compute_tolerance(result.target) / 2:
        advice = "No action is needed. They cover more than asked, so they could be narrower."
        return Finding("trust", headline, advise_model_action(source, advice, "calibrate")[:1])
    step = Step("No action is needed. Audit again as new actuals arrive.")
    return Finding("trust", headline, [step])
