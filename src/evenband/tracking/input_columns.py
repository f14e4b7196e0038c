"""Which input columns of a model must reach it as text."""

from collections.abc import Iterable

import pandas as pd

from evenband.features.pipeline import FeaturePipeline


def describe_input_columns(inputs: FeaturePipeline) -> dict[str, bool]:
    """Map each input column's name to whether a request must carry it as text.

    MLflow parses a CSV request with pandas's type inference, unless the signature gives the column
    a type. That would merge labels such as `1.1` and `1.10`, or `7` and `007`.
    """
    templates = (inputs.templates or {}).items()
    text_columns = {name for name, labels in templates if _has_numeric_collision(labels)}
    if inputs.schema is not None:
        columns = inputs.schema.columns.items()
        text_columns |= {name for name, column in columns if column.labels.has_value_collision}
    return {name: name in text_columns for name in inputs.file_names}


def _has_numeric_collision(labels: Iterable[object]) -> bool:
    texts = pd.Series([label for label in labels if isinstance(label, str)], dtype=object)
    return not pd.to_numeric(texts, errors="coerce").dropna().astype(float).is_unique
