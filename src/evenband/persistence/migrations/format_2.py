"""Rewrites a `model.json` of format 2 as format 3. The other files need no change.

Format 2 was one flat record for the model, and each part had a hand-written record.
"""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from evenband.persistence.codec import deserialise_table

Tree = Any

# Each table maps the path of a record to its renamed keys. A path comes before its prefixes, and
# passes through lists.
_FORECAST_KEYS = {
    "forecaster.layout.cycles": {"slots": "slot_count", "own": "is_per_series"},
    "forecaster.layout": {
        "time": "time_column",
        "crowd": "rows_per_step",
        "series": "series_columns",
        "known": "series_indices",
        "numbers": "numeric_columns",
        "labels": "label_indices",
        "cycles": "seasonalities",
        "waves": "fourier_periods",
    },
    "forecaster.warp": {"knee": "scale"},
    "forecaster.experts.shapes": {
        "slopes": "coefficients",
        "middle": "mean_time",
        "end": "end_time",
        "offset": "intercept",
    },
    "forecaster.experts.terms": {"rates": "half_life_indices"},
    "forecaster.experts.levels": {"latest": "last_times", "previous": "last_values"},
    "forecaster.experts": {
        "shapes": "regressor",
        "terms": "residual_features",
        "spreads": "noise_scales",
        "between": "between_series_std",
    },
    "forecaster.blend": {
        "crowd": "rows_per_step",
        "products": "term_products",
        "errors": "error_products",
    },
    "forecaster.widths.recent": {"latest": "last_times", "previous": "last_values"},
    "forecaster.widths": {
        "centres": "level_range",
        "usual": "baseline_coefficients",
        "recent": "recent_errors",
        "tails": "tail_coefficients",
    },
    "forecaster": {
        "layout": "schema",
        "warp": "transform",
        "blend": "blender",
        "widths": "error_scale",
        "blindness": "missing_value_error",
    },
    "tails": {"overall": "thresholds", "by_label": "group_thresholds"},
    "drift.tails": {"overall": "thresholds", "by_label": "group_thresholds"},
    "drift": {"typical": "half_width", "tails": "quantile_tracker"},
    "ledger": {"identities": "keys", "counted": "clipped_actuals"},
    "tally": {"judged": "evaluated"},
    "": {
        "time": "time_column",
        "lately": "recent_start",
        "end": "history_end",
        "unordered": "is_unordered",
        "by_chance": "exchangeable_end",
        "around_model": "uses_base_model",
        "tails": "quantile_tracker",
        "drift": "drift_tracker",
        "identity": "key_kind",
        "ledger": "observation_log",
        "tally": "update_counts",
        "errors": "backtest_errors",
        "sentences": "summary_lines",
    },
}
_SCALING = {"x_spread": "x_scale", "y_spread": "y_scale", "unit": "mean_absolute_target"}
_MODEL_KEYS = {
    "columns": {"labels": "column_labels", "types": "dtype_kinds", "fill": "fill_values"},
    "predictor.scaling": _SCALING,
    "predictor": {"on_errors": "fits_residuals", "whole_numbers": "is_integer_valued"},
    "profile": {"reach": "tail_extents", "complete": "complete_columns"},
    "extras.errors": {"largest": "max_error"},
}
_PART_KEYS = {
    "scaling": {"": _SCALING},
    "networks": {"": {"edges": "bin_edges"}},
    "auto": {"limits": {"least": "min_prediction", "greatest": "max_prediction"}},
    "first stage": {
        "encoding": {"spread": "scale", "order": "top_indices"},
        "error_scale": {"folds": "fold_count"},
    },
    "boosting": {"": {"folds": "fold_count"}},
    "linear": {"": {"squashed": "uses_asinh"}},
    "estimator": {"": {"gain": "slope", "shift": "intercept"}},
    "kernel": {"": {"ranked": "is_ranked", "gains": "inverse_scales"}},
    "neighbours": {"": {"blur": "distance_offset"}},
}
# A custom method's references to these were saved by import path.
_AUTO_PACKAGE = "evenband.methods.auto."
_AUTO_KINDS = {"FirstStage": "first stage", "TargetScale": "target scale"}


def migrate_format_2(tree: Tree, arrays: Mapping[str, NDArray[Any]]) -> Tree:
    """Return the tree of format 3: models that wrap one another."""
    tree = _migrate_parts(tree)
    folds = [
        {"base": _migrate_split(fold, arrays)} for fold in (tree, *tree.get("other_folds", ()))
    ]
    model = _make_part("novelty model", folds[0])
    if len(folds) > 1:
        summary = folds[0]["base"]["error_summary"]
        fields = {"folds": {"$tuple": folds}, "pooled_error_summary": summary}
        model = _make_part("cross-conformal model", fields)
    if forecast := tree.get("forecast"):
        forecast = _rename_keys(forecast, _FORECAST_KEYS)
        if forecaster := forecast.get("forecaster"):
            forecast["forecaster"] = _make_part("regression forecaster", forecaster)
        model = _make_part("forecast model", {"base": model, "forecast": forecast})
    return model


def _migrate_split(record: Tree, arrays: Mapping[str, NDArray[Any]]) -> Tree:
    record = _rename_keys(record, _MODEL_KEYS)
    statistics = record.get("profile")
    return {
        "options": record["options"],
        "pipeline": _migrate_pipeline(record["columns"], arrays),
        "predictor": record["predictor"],
        "calibrator": _migrate_calibrator(record["calibrator"]),
        "has_groups": record["related"],
        "training_row_count": record.get("training_rows", 0),
        "statistics": statistics and statistics | {"max_trend_margin": None},
        "fingerprints": record.get("fingerprints"),
        "reference": record.get("reference"),
        "error_summary": record.get("extras", {}).get("errors"),
    }


def _migrate_pipeline(record: Tree, arrays: Mapping[str, NDArray[Any]]) -> Tree:
    if (tables := record.get("templates")) is not None:
        keys = [table["$table"] for table in tables]
        pairs = [[deserialise_table(arrays[key]).columns[0], {"$series": key}] for key in keys]
        tables = {"$dict": pairs}
    record = record | {"templates": tables}
    if (encoder := record.pop("encoder")) is None:
        return record
    options = encoder["spelling"]
    schema = {
        "$id": "schema",
        "columns": {
            "$dict": [[cell.pop("name"), _migrate_cell(cell)] for cell in encoder["cells"]]
        },
        "parse_options": {"decimal": options["decimal"], "date_order": options["order"]},
        "ignored": {"$dict": encoder["ignored"]},
    }
    record["encoder"] = {
        "schema": schema,
        "column_encoders": {"$tuple": [*map(_migrate_column_encoder, encoder["columns"])]},
        "missing_indices": encoder["gappy"],
        "width": encoder["width"],
    }
    return record | {"schema": {"$same": "schema"} if record["preprocessor"] is None else None}


def _migrate_cell(cell: Tree) -> Tree:
    cell.setdefault("requires_naive", cell["holds"] == "date" and not cell.get("zone"))
    names = {"holds": "content_type", "is_local": "has_locale_decimal"}
    return _rename_keys(cell, {"labels": {"had_gaps": "had_missing"}, "": names})


def _migrate_column_encoder(column: Tree) -> Tree:
    kind = {"category": "labels", "date": "dates"}.get(column["kind"], "numbers")
    return _make_part(kind, {key: column[key] for key in column.keys() - {"name", "kind"}})


def _migrate_calibrator(record: Tree) -> Tree:
    if entries := record.get("own"):
        fields = {
            field: {"$dict": [[entry["label"], entry[key]] for entry in entries]}
            for field, key in (("calibrated", "calibrated"), ("sizes", "rows"))
        }
        return _make_part("custom calibration", fields)
    fields = {
        kind: {"$dict": [[{"$tuple": [e.pop("label"), e.pop("bin")]}, e] for e in entries]}
        for kind, entries in record.items()
    }
    return _make_part("calibrator", fields)


def _migrate_parts(node: Tree) -> Tree:
    """Return the tree with every tagged object in format 3, wherever a method holds it."""
    if isinstance(node, list):
        return [*map(_migrate_parts, node)]
    if not isinstance(node, dict):
        return node
    node = {key: _migrate_parts(item) for key, item in node.items()}
    if not node.keys() & {"$part", "$module", "$object"}:
        return node
    identity, fields = {"$id": node.pop("number", None)}, node["fields"]
    if node.get("$object", "").startswith(_AUTO_PACKAGE):
        fields = {key: item for key, item in fields.items() if not key.startswith("_")}
        kind = _AUTO_KINDS.get(node["$object"].rpartition(".")[2])
        return _make_part(kind, fields) | identity if kind else fields
    if node.get("$part") == "calibrator":
        return _migrate_calibrator(fields) | identity
    return (_make_part(node["$part"], fields) if "$part" in node else node) | identity


def _make_part(kind: str, fields: Tree) -> Tree:
    fields = _rename_keys(fields, _PART_KEYS.get(kind, {}))
    if kind == "auto":
        fields["first_stage"] = _make_part("first stage", fields["first_stage"])
    if kind == "first stage":
        fields["learners"] = {name: _make_part(name, f) for name, f in fields["learners"].items()}
    return {"$part": kind, "fields": fields}


def _rename_keys(record: Tree, names_by_path: Mapping[str, Mapping[str, str]]) -> Tree:
    for path, names in names_by_path.items():
        record = _rename_at(record, path.split(".") if path else [], names)
    return record


def _rename_at(node: Tree, path: list[str], names: Mapping[str, str]) -> Tree:
    if isinstance(node, list):
        return [_rename_at(item, path, names) for item in node]
    if node is None or (path and path[0] not in node):
        return node
    if path:
        return node | {path[0]: _rename_at(node[path[0]], path[1:], names)}
    return {names.get(key, key): item for key, item in node.items()}
