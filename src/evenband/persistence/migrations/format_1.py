"""Rewrites a `model.json` of format 1 as format 2. The other files need no change.

Format 1 was a tree of objects, each named by its class: {"part": name, "fields": {...}}.
"""

from typing import Any

from evenband.errors import EvenbandError

Tree = Any

# The parts whose fields are unchanged, with their kinds in format 2.
_KINDS = {
    "Absolute": "absolute",
    "Additive": "additive",
    "Band": "band",
    "Centred": "centred",
    "ConformalRidge": "ridge fit",
    "Histogram": "histogram",
    "LogScaled": "log scaled",
    "Monotone": "monotone",
    "Multiplicative": "multiplicative",
    "Ridge": "ridge penalty",
    "RowUniform": "row uniform",
    "Scaled": "scaled",
    "Scaling": "scaling",
    "Scored": "networks",
    "TwoParameter": "two parameter",
    "Zero": "zero",
    "quadratic": "quadratic",
}
_LEARNERS = {
    "Boosted": "boosting",
    "Forest": "forest",
    "Linear": "linear",
    "Neighbours": "neighbours",
    "Network": "network",
}


def migrate_format_1(tree: Tree) -> Tree:
    """Return the records of format 2 for a model of format 1."""
    model = _inline_references(tree, {})["fields"]
    calibrations = [(None, model["overall"]), *model["by_label"]["dict"]]
    return {
        "options": _to_record(model["options"]),
        "columns": _convert_columns(model["inputs"]["fields"]),
        "predictor": _convert_predictor(model["predictor"]),
        "calibrator": _convert_calibrator(calibrations),
        "related": model["related"],
    }


def _inline_references(node: Tree, objects: dict[int, Tree]) -> Tree:
    """Return the tree with each reference to an earlier object replaced by that object."""
    if isinstance(node, list):
        return [_inline_references(item, objects) for item in node]
    if not isinstance(node, dict):
        return node
    if node.keys() == {"same"}:
        return objects[node["same"]]
    if node.keys() >= {"number", "fields"}:
        fields = {name: _inline_references(item, objects) for name, item in node["fields"].items()}
        objects[node["number"]] = node | {"fields": fields}
        return objects[node["number"]]
    return {key: _inline_references(item, objects) for key, item in node.items()}


def _to_record(node: Tree) -> Tree:
    """Return any value in format 2, with each part as the bare record of its fields."""
    match node:
        case {"part": _, "fields": fields}:
            return {name: _to_record(item) for name, item in fields.items()}
        case {"tuple": items}:
            return {"$tuple": [_to_record(item) for item in items]}
    return _convert_value(node)


def _convert_value(node: Tree) -> Tree:
    """Return any value in format 2, with each part as an object of its kind."""
    match node:
        case {"list": items}:
            return [_convert_value(item) for item in items]
        case {"tuple": items}:
            return {"$tuple": [_convert_value(item) for item in items]}
        case {"dict": pairs}:
            return {"$dict": [[_convert_value(key), _convert_value(item)] for key, item in pairs]}
        case {"tensor": {"array": key}}:
            return {"$tensor": key}
        case {"named": name}:
            return {"$named": _KINDS.get(name, name)}
        case {"part": name, "fields": fields}:
            return _convert_part(name, fields)
        case {"module": name, "fields": fields}:
            return {"$module": _KINDS.get(name, name), "fields": _convert_values(fields)}
        case {"object": name, "fields": fields}:
            return {"$object": name, "fields": _convert_values(fields)}
        case dict():
            return {f"${key}": item for key, item in node.items()}
    return node


def _convert_values(fields: dict[str, Tree]) -> Tree:
    return {name: _convert_value(item) for name, item in fields.items()}


def _convert_part(name: str, fields: dict[str, Tree]) -> Tree:
    if name in _KINDS:
        return {"$part": _KINDS[name], "fields": _convert_values(fields)}
    if name == "Stacked":
        return {"$part": "auto", "fields": _convert_auto(fields)}
    if name == "Calibrator":
        return {"$part": "calibrator", "fields": {"scores": _convert_scores(None, fields)}}
    if name in ("CalibratedScores", "CalibratedStack"):
        calibrator = {"$part": "calibrator", "fields": _convert_score_groups(None, fields)}
        fields = {"predictor": _convert_value(fields["model"]), "calibrator": calibrator}
        return {"$part": "split conformal", "fields": fields}
    raise EvenbandError(
        f"Your own method in this model holds {name}, an inner part of evenband that has changed. "
        "Fit the model again."
    )


def _convert_columns(inputs: dict[str, Tree]) -> Tree:
    encoder = None
    if inputs["encoder"] is not None:
        old = _to_record(inputs["encoder"])
        schema = old["schema"]
        parts = schema["names"]["$tuple"], schema["kinds"]["$tuple"], old["coders"]["$tuple"]
        cells = [
            {
                "name": name,
                "holds": kind,
                "is_local": True,
                "requires_naive": False,
                "labels": {"known": coder.get("labels", {"$tuple": []})},
                **schema["spelling"],
            }
            for name, kind, coder in zip(*parts, strict=True)
        ]
        encoder = {
            "cells": cells,
            "ignored": [],
            "columns": [
                {"name": name, "kind": kind, **coder}
                for name, kind, coder in zip(*parts, strict=True)
            ],
            "spelling": schema["spelling"],
            "gappy": old["gappy"],
            "width": old["width"],
        }
    return _to_record(inputs["layout"]) | {
        "preprocessor": _convert_value(inputs["preprocessor"]),
        "encoder": encoder,
        "estimator": _convert_value(inputs["regressor"]),
        "fill": _convert_value(inputs["fill"]),
    }


def _convert_predictor(node: Tree) -> Tree:
    if node["part"] == "Band":
        return {"fitted": _convert_value(node), "scaling": None}
    if node["part"] == "Around":
        return _convert_predictor(node["fields"]["errors"]) | {"on_errors": True}
    fields = node["fields"]
    return {
        "fitted": _convert_value(fields["predictor"]),
        "scaling": _to_record(fields["scaling"]),
        "frequent_targets": _convert_value(fields["landmarks"]),
    }


def _convert_auto(fields: dict[str, Tree]) -> Tree:
    first = fields["first"]["fields"]
    learners = {_LEARNERS[each["part"]]: _to_record(each) for each in first["learners"]["tuple"]}
    return {
        "target_scale": _to_record(fields["scale"]),
        "first_stage": {
            "encoding": _to_record(first["viewer"]),
            "learners": learners,
            "blend": _to_record(first["blend"]),
            "error_scale": _to_record(first["doubt"]),
            "meta_centre": _to_record(first["centre"]),
            "meta_spread": _to_record(first["spread"]),
            "n_ranks": first["n_ranks"],
        },
        "networks": _to_record(fields["networks"]),
        "alpha": fields["alpha"],
    }


def _convert_calibrator(calibrations: list[tuple[str | None, Tree]]) -> Tree:
    """Return the scores of every label as one record, or a method's own calibrations."""
    record: dict[str, list[Tree]] = {}
    for label, calibration in calibrations:
        node = calibration["fields"]["estimator"]
        if node["part"] == "CalibratedAround":
            node = node["fields"]["errors"]
        if node["part"] == "CalibratedStandardised":
            node = node["fields"]["calibrated"]
        if node.get("part") == "CalibratedBand":
            groups = {"scores": [_make_entry(label, 0, node["fields"]["errors"])]}
        elif _is_built_in(calibration["fields"]["estimator"], node):
            groups = _convert_score_groups(label, node["fields"])
        else:
            rows = calibration["fields"]["rows"]
            groups = {"own": [{"label": label, "rows": rows, "calibrated": _convert_value(node)}]}
        for kind, entries in groups.items():
            record.setdefault(kind, []).extend(entries)
    return record


def _is_built_in(outer: Tree, calibrated: Tree) -> bool:
    """Return whether the model's predictor is the very one whose scores `calibrated` holds."""
    if calibrated.get("part") not in ("CalibratedScores", "CalibratedStack"):
        return False
    standardised = outer["fields"].get("errors", outer)["fields"]["model"]
    return standardised["fields"]["predictor"] is calibrated["fields"]["model"]


def _convert_score_groups(label: str | None, fields: dict[str, Tree]) -> Tree:
    groups = {"scores": _convert_scores(label, fields["calibrator"]["fields"])}
    if "open_scores" in fields:
        groups["uncertain"] = [_make_entry(label, 0, fields["open_scores"])]
    return groups


def _convert_scores(label: str | None, calibrator: dict[str, Tree]) -> list[Tree]:
    return [_make_entry(label, bin_ or 0, values) for bin_, values in calibrator["scores"]["dict"]]


def _make_entry(label: str | None, bin_: int, values: Tree) -> Tree:
    return {"label": label, "bin": bin_, "values": _convert_value(values)}
