"""A registered model's code. MLflow copies this file into each version, and runs it to load one.

Registered copies never change, so `evenband.tracking.serving.open_model` must keep its signature.
"""

import sys
from typing import Any

import pandas as pd
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel


class IntervalPythonModel(PythonModel):
    def load_context(self, context: Any) -> None:
        # An installed evenband takes precedence. The archive is for environments without one.
        sys.path.append(context.artifacts["source"])
        from evenband.tracking.serving import open_model

        self._handle_request = open_model(
            context.artifacts["model"], context.model_config["trusted"]
        )

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        return self._handle_request(model_input, params or {})


set_model(IntervalPythonModel())
