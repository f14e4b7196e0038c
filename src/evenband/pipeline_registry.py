"""The pipelines, built for the datasets and methods that the run selects."""

from collections import defaultdict

from kedro.pipeline import Pipeline

from evenband.benchmark.frame_peers import FRAME_PEERS
from evenband.benchmark.parameters import get_current_parameters
from evenband.pipelines import (
    calibration,
    evaluation,
    figures,
    forecasting,
    frame_peers,
    ingestion,
    panels,
    preprocessing,
    reporting,
    training,
)


def register_pipelines() -> dict[str, Pipeline]:
    parameters = get_current_parameters()
    datasets, selection = parameters.datasets, parameters.select_methods()
    # The selected methods of each dataset, for each group of nodes that produces intervals.
    routes: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for dataset, methods in selection.items():
        for method in methods:
            is_frame_peer = parameters.recipes[method].base in FRAME_PEERS
            route = "frame_peer" if is_frame_peer else parameters.get_table_kind(dataset)
            routes[route][dataset].append(method)
    stages = {
        "ingestion": ingestion.create_pipeline(datasets, parameters.coverage_by),
        "preprocessing": preprocessing.create_pipeline(datasets),
        "training": training.create_pipeline(routes["random"])
        + frame_peers.create_pipeline(routes["frame_peer"]),
        "calibration": calibration.create_pipeline(routes["random"]),
        "forecasting": forecasting.create_pipeline(routes["walk"])
        + panels.create_pipeline(routes["panel"]),
        "evaluation": evaluation.create_pipeline(selection),
        "reporting": reporting.create_pipeline(datasets),
    }
    benchmark = sum(stages.values(), Pipeline([]))
    return {
        "__default__": benchmark,
        "benchmark": benchmark,
        **stages,
        "figures": figures.create_pipeline(parameters.ablation.dataset),
    }
