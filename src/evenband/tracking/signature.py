"""The MLflow signature of a registered model."""

from collections.abc import Mapping, Sequence

from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from evenband.decisions.answers import ANSWER_COLUMNS

# MLflow allows one type for each key of `params`.
PARAM_TYPES = {
    "alpha": "double",
    "quantiles": "string",
    "over": "double",
    "over_column": "string",
    "by": "string",
    "horizon": "long",
    "mean": "boolean",
    "notes": "boolean",
    "explain": "boolean",
    "total": "boolean",
}
# MLflow drops an undeclared key before the model sees it. Declaring these lets it return an error.
_MISSPELT_PARAM_TYPES = {"quantile": "double"}


def build_signature(
    columns: Mapping[str, bool], alpha: float, targets: Sequence[str | int] = ()
) -> ModelSignature:
    """Return the signature, for `columns` that map each name to whether it must be text.

    The other columns have the type `any`: a stricter type refuses an integer for a double, a
    missing value for an integer, or a categorical for a string. No column is required, because a
    request with a `horizon` needs none. In any other, the model names those that are absent.
    """
    params = [
        ParamSpec(name, dtype, float(alpha) if name == "alpha" else None)
        for name, dtype in (PARAM_TYPES | _MISSPELT_PARAM_TYPES).items()
    ]
    inputs = [
        ColSpec("string" if text else AnyType(), name, required=False)
        for name, text in columns.items()
    ]
    prefixes = [f"{target}_" for target in targets] or [""]
    outputs = [ColSpec("double", prefix + name) for prefix in prefixes for name in ANSWER_COLUMNS]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(params))
