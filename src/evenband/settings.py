"""Kedro's project settings."""

import os
import warnings

from evenband.benchmark.hooks import ProjectLockHooks, SummaryHooks, TrackingHooks
from evenband.benchmark.keys import KeyHooks
from evenband.benchmark.viz import LatestRunConfigLoader, WorkflowHooks

os.environ.setdefault("KEDRO_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
# Kedro 1.7 calls OmegaConf by an old name, which users can do nothing about.
warnings.filterwarnings("ignore", r"register_new_resolver\(\) is deprecated")
# Nodes that gather several namespaces, such as the report, have dotted inputs by design.
warnings.filterwarnings("ignore", r"One or more dataset names contain '\.'")

HOOKS = (KeyHooks(), WorkflowHooks(), TrackingHooks(), SummaryHooks(), ProjectLockHooks())
DISABLE_HOOKS_FOR_PLUGINS = ("kedro-telemetry", "kedro-viz")
CONFIG_LOADER_CLASS = LatestRunConfigLoader
CONFIG_LOADER_ARGS = {
    "base_env": "base",
    "default_run_env": "local",
    # An environment then changes single keys, not whole sections.
    "merge_strategy": {"parameters": "soft"},
}
