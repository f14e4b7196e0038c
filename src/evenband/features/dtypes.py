"""Restores the training dtypes for a custom estimator, from any file or request."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from evenband.features.digests import is_digest, reveal_labels
from evenband.features.labels import LabelVocabulary, normalise_label
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import ColumnParser, Series
from evenband.features.redaction import Redactor, mask_cells
from evenband.io.cells import NULL_STRINGS, as_arrow, factorize_cells, format_cell, is_text

_MAX_TEMPLATE_LABELS = 10_000
_STORABLE = ("string", "integer", "floating", "boolean", "date", "time", "decimal")


def build_templates(frame: pd.DataFrame, names: Sequence[str]) -> dict[str, Series]:
    """Return a short Series for each column but those of float64: its dtype, and any labels."""
    templates = {}
    for i, dtype in enumerate(frame.dtypes):
        if dtype == np.float64:
            continue
        cells = frame.iloc[:, i]
        template = cells.iloc[:0]
        if dtype == "category":
            template = pd.Series(pd.Categorical(dtype.categories, dtype=dtype))
        elif dtype.kind in "OU" and pd.api.types.infer_dtype(cells) in _STORABLE:
            values = cells.drop_duplicates()
            template = values if len(values) <= _MAX_TEMPLATE_LABELS else template
        templates[names[i]] = template.reset_index(drop=True).copy()
    return templates


def restore(
    frame: pd.DataFrame, templates: Mapping[str, Series], parse_options: ParseOptions | None
) -> pd.DataFrame:
    """Return a table with each column in the dtype of its template, or else as float64."""
    dtypes = frame.dtypes.to_numpy()
    if not templates and all(dtype == np.float64 for dtype in dtypes):
        return frame
    changed, parse_options = {}, ParseOptions.from_frame(frame, parse_options)
    for i, (name, dtype) in enumerate(zip(frame.columns.tolist(), dtypes, strict=True)):
        template = templates.get(name)
        if template is None and dtype == np.float64:
            continue
        template = pd.Series(dtype=float) if template is None else template
        if template.dtype == "category":
            template = _reveal_categories(template, frame.iloc[:, i])
        if dtype == template.dtype and dtype.kind not in "OU":
            continue
        # Free text has no labels to restore.
        if (
            parse_options.source_format == "python"
            and template.dtype.kind in "OU"
            and template.empty
        ):
            continue
        cells = frame.iloc[:, i]
        if not (dtype == template.dtype and cells.isin(template).all()):
            changed[i] = _cast_to_template(template, cells, parse_options)
    if changed:
        frame = frame.copy(deep=False)
        frame.attrs = {}
    for i, cells in changed.items():
        frame.isetitem(i, cells.array if cells.dtype != object else cells.set_axis(frame.index))
    return frame


def redact_template(name: str, template: Series, redactor: Redactor) -> Series:
    """Return a template without rare labels. A category's digest retains its code."""
    if template.dtype.kind not in "OU":
        return template
    if name in redactor.unused_columns:
        return mask_cells(template).iloc[:0]
    redacted = redactor.redact_cells(name, template)
    if template.dtype == "category":
        return redacted
    return redacted[[not is_digest(label) for label in redacted]].reset_index(drop=True)


def _reveal_categories(template: Series, cells: Series) -> Series:
    stored = template.cat.categories.tolist()
    if not any(map(is_digest, stored)):
        return template
    return template.cat.rename_categories(reveal_labels(stored, factorize_cells(cells)[1]))


def _cast_to_template(template: Series, cells: Series, parse_options: ParseOptions) -> Series:
    dtype = template.dtype
    if dtype.kind in "OU":
        return _cast_labels(template, cells, parse_options)
    if dtype.kind == "M":
        zone = getattr(pa.array(template).type, "tz", None)
        if zone is not None and getattr(cells.dtype, "tz", None) is not None:
            return cells.dt.tz_convert(zone).astype(dtype)
        times = pd.Series(
            ColumnParser("date", zone=zone, requires_naive=zone is None).read(cells, parse_options)[
                0
            ]
        )
        times = times.dt.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
        return times.astype(dtype)
    if dtype.kind == "m":
        seconds, _ = ColumnParser("duration").read(cells, parse_options)
        return pd.Series(pd.to_timedelta(seconds, "s")).astype(dtype)

    values = pd.Series(
        ColumnParser("boolean" if dtype.kind == "b" else "number").read(cells, parse_options)[0]
    )
    if dtype.kind in "iu" and (cells.dtype.kind in "iu" or is_text(cells)):
        # By way of floats, a long integer would lose digits.
        with suppress(pa.ArrowInvalid):
            exact = as_arrow(cells) if is_text(cells) else pa.array(cells)
            values = exact.cast(pa.int64()).to_pandas(
                types_mapper={pa.int64(): pd.Int64Dtype()}.get
            )
    with suppress(TypeError, ValueError), np.errstate(all="ignore"):
        converted = values.astype(dtype)
        if dtype.kind == "f" or ((converted == values) | values.isna()).all():
            return converted
    # A missing value or a fraction does not fit the dtype, so it comes as pandas's readers would
    # give it.
    return values.astype(object).fillna(np.nan) if dtype.kind == "b" else values.astype(float)


def _cast_labels(template: Series, cells: Series, parse_options: ParseOptions) -> Series:
    """Return each cell as the value that `fit` saw for it. Any other cell stays as it is."""
    seen = {format_cell(value): value for value in template.dropna().tolist()}
    are_numbers = bool(seen) and all(isinstance(value, int | float) for value in seen.values())
    are_text = template.dtype == "str" or (bool(seen) and set(map(type, seen.values())) == {str})
    labels = LabelVocabulary(
        tuple(seen), had_missing=template.hasnans or template.dtype == "category"
    )
    from_python = parse_options.source_format == "python"

    def cast_cell(cell: Any) -> Any:
        if format_cell(cell) in seen:
            return seen[format_cell(cell)]
        if len(candidates := labels.find_matches(normalise_label(cell))) == 1:
            return seen[labels.known[candidates[0]]]
        if not format_cell(cell) or (not from_python and normalise_label(cell) in NULL_STRINGS):
            return cell if from_python and template.dtype == object else np.nan
        if are_numbers:
            return pd.to_numeric(cell, errors="coerce")
        return format_cell(cell) if are_text else cell

    codes, unique = factorize_cells(cells)
    values = pd.Series([cast_cell(cell) for cell in unique], dtype=object).take(codes)
    if template.dtype != "category":
        return values.astype(template.dtype)
    known = template.cat.categories
    new = [value for value in values.dropna().unique() if value not in known]
    categories = pd.Index([*known, *new]) if new else known
    return values.astype(pd.CategoricalDtype(categories, template.cat.ordered))
