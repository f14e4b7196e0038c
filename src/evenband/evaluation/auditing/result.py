"""The result of an audit, as text and as a page."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from evenband.evaluation.auditing.counts import MissCounts, compute_tolerance
from evenband.evaluation.auditing.findings import Finding, Verdict, select_finding
from evenband.evaluation.auditing.measurements import MIN_EVENNESS_ROWS, Measurements
from evenband.evaluation.auditing.shortfalls import format_time
from evenband.io.atomic import replace_file

_MAX_TABLES, _MAX_LIST_ITEMS = 6, 20


@dataclass(frozen=True)
class Audit(Measurements):
    """The result of `evenband.audit`: its `Measurements`, and the finding that they support."""

    @property
    def finding(self) -> Finding:
        """The verdict, the shortfalls that it rests on, and the next steps."""
        return select_finding(self)

    @property
    def verdict(self) -> Verdict:
        """One of "trust", "do not trust" and "too few rows"."""
        return self.finding.verdict

    def headline(self) -> str:
        """Return the verdict and its grounds, as text."""
        return self.finding.headline

    def describe_source(self) -> str:
        """Return what was audited, and when."""
        text = f"Audit of {self.bounds_name} for {self.source.target}"
        if self.source.file:
            text += f" in {self.source.file}"
        if self.by_period is not None:
            first, last = self.by_period["start"].iloc[0], self.by_period["end"].iloc[-1]
            text += f", from {format_time(first)} to {format_time(last)}"
        return f"{text}. Made on {self.source.day}."

    def describe_counts(self) -> list[str]:
        """Return the overall figures, as lines of text."""
        lines, count = [], self.bounded
        if self.unbounded:
            lines.append(
                f"{self.unbounded:,} of {self.rows:,} rows are unbounded. They cannot miss, so "
                "every figure here leaves them out."
            )
        if count.rows:
            low, high = count.coverage_range
            above = f"above the upper bound in {count.above:,} ({count.above / count.rows:.1%})"
            below = f"below the lower bound in {count.below:,} ({count.below / count.rows:.1%})"
            sides = {"upper": above, "lower": below, None: f"{above}, and {below}"}
            lines.append(
                f"Coverage is {count.coverage:.1f}% of {count.rows:,} rows (95% interval {low:.1f} "
                f"to {high:.1f}), against a target of {self.target:g}%."
            )
            lines.append(f"The actual value is {sides[self.one_sided]}.")
        if self.source.alpha is None:
            option = "--alpha" if self.source.file else "alpha"
            lines.append(f"The target of {self.target:g}% is assumed. Give {option} for another.")
        if self.source.weight and count.dispersion > 1:
            lines.append(
                f"Figures are weighted by {self.source.weight}, so about {count.dispersion:.1f} "
                "rows count as one."
            )
        elif count.dispersion > 1:
            lines.append(
                f"Misses are correlated in time, so about {count.dispersion:.1f} rows count as one."
            )
        if self.crossed:
            lines.append(f"{self.crossed:,} rows have crossed bounds, and count as missed.")
        return [*lines, *filter(None, [self.single_value_notice])]

    def describe_metrics(self) -> dict[str, str]:
        """Return the interpretation of each metric that these rows support, by name."""
        texts = {}
        if math.isfinite(self.metrics["width"]):
            width, score = (
                _format_number(self.metrics[key]) for key in ("width", "interval_score")
            )
            texts["Mean width"] = f"{width}, in the units of {self.source.target}."
            texts["Interval score"] = (
                f"{score}: the width plus a penalty for how far each miss falls outside. Of "
                "two sets of intervals for these rows, prefer the one that scores lower."
            )
        if self.metrics.get("evenness_rows", 0) >= MIN_EVENNESS_ROWS and (
            evenness := self._describe_evenness()
        ):
            texts["Evenness"] = evenness
        return texts

    def describe_status(self, condition: str) -> str:
        """Return how the label or series with this `condition` fails, or "" if it does not."""
        if failure := self.series_failures.get(condition):
            side = "on both sides" if failure.count.side == "both" else failure.count.side
            return f"fails {side} {failure.describe_period()}"
        return "too low" if any(each.description == condition for each in self.segments) else ""

    def list_tables(self) -> list[tuple[str, list[tuple[str, MissCounts, str]]]]:
        """Return the title and the (condition, counts, status) rows of each coverage table.

        The series come first, then the columns with a failing label.
        """
        groups = self.by_label
        if self.by_series:
            others = {n: c for n, c in groups.items() if c.keys() != self.by_series.keys()}
            groups = {f"series ({len(self.by_series):,} found)": self.by_series} | others
        tables = []
        for name, counts in groups.items():
            items = list(counts.items())[: _MAX_LIST_ITEMS + 1]
            rows = [
                (condition, count, self.describe_status(condition)) for condition, count in items
            ]
            tables.append((f"Coverage by {name}", rows))
        tables.sort(key=lambda table: not any(status for *_, status in table[1]))
        return tables[:_MAX_TABLES]

    def __str__(self) -> str:
        finding = self.finding
        lines = [finding.headline]
        for index, step in enumerate(finding.steps):
            lines.append(step.text if index else f"Next: {step.text}")
            lines += [f"  {step.command}"] if step.command else []
        lines += ["", self.describe_source(), *self.describe_counts()]
        if shortfalls := self.ranking.shortfalls[:_MAX_LIST_ITEMS]:
            lines += ["Covered too little:", *(f"  {shortfall}" for shortfall in shortfalls)]
        for title, rows in self.list_tables():
            lines.append(f"{title}:")
            for condition, count, status in rows:
                line = f"  {condition}: {count.coverage:.0f}% of {count.rows:,} rows"
                lines.append(f"{line}, {status}" if status else line)
        lines += [f"{name}: {text}" for name, text in self.describe_metrics().items()]
        return "\n".join(lines)

    def to_html(self, path: str | PathLike[str] | None = None) -> str:
        """Return a self-contained page, and write it to `path` if that is given."""
        # matplotlib and seaborn are slow to import.
        from evenband.evaluation.auditing.figures import draw_figures, draw_series_panels
        from evenband.reporting.html import render_template

        page = render_template(
            "audit.html",
            audit=self,
            finding=self.finding,
            shortfalls=self.ranking.shortfalls[:_MAX_LIST_ITEMS],
            images=draw_figures(self),
            series_panels=draw_series_panels(self),
        )
        if path is not None:
            with replace_file(Path(path)) as temporary_path:
                temporary_path.write_text(page, encoding="utf-8")
        return page

    def _describe_evenness(self) -> str | None:
        """Return the finding's reading of evenness, with the cluster figures if they support it.

        The clusters' distance from the target also grows with over-coverage and with a failure of
        all rows, and misses a label that the clusters cut across, so it decides nothing.
        """
        finding, mad, floor = self.finding, self.metrics["mad"], self.metrics["mad_floor"]
        figures = (
            f" Clusters of similar rows are {mad:.1f} points from the target on average, where "
            f"chance alone gives {floor:.1f}."
        )
        if finding.is_uneven:
            return "uneven." + (figures if mad > 1.5 * floor else "")
        if finding.verdict != "trust":
            return None
        if mad <= 1.5 * floor and not self.segments:
            return f"as even as can be told.{figures}"
        min_coverage = self.target - compute_tolerance(self.target)
        return f"no kind of row is clearly covered under {min_coverage:g}%."


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
