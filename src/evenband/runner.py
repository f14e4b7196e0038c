"""Kedro runners that skip stored nodes, show progress and survive the death of a worker."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from graphlib import TopologicalSorter
from importlib.util import find_spec
from typing import Any

import rich
from joblib import cpu_count
from kedro.io import CatalogProtocol, MemoryDataset
from kedro.pipeline import Node, Pipeline
from kedro.runner import AbstractRunner
from pluggy import PluginManager
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from evenband.benchmark.catalog import StoredResult
from evenband.benchmark.datasets.registry import DATASETS
from evenband.benchmark.parameters import get_project_root
from evenband.benchmark.records import Failure, record_failure
from evenband.benchmark.workers import NodeResult, WorkerPool, open_dask_pool, open_local_pool
from evenband.errors import EvenbandError

logger = logging.getLogger(__name__)

Catalog = CatalogProtocol[Any, Any]

_LOG_INTERVAL_SECONDS = 30
_POLL_INTERVAL_SECONDS = 0.25
# The approximate cost of a training node relative to any other, for the same dataset.
_TRAINING_COST = 20
# Assumed for a user's table, which has not been read when the nodes are scheduled.
_DEFAULT_ROW_COUNT = 5000


class PoolRunner(AbstractRunner):
    """Run the nodes in `workers` processes on this machine. This is the default runner.

    Kedro's node and dataset hooks do not fire in the workers.

    Attributes
    ----------
    seconds : dict
        After a run, the workers' total time for each kind of node, such as `train`.
    """

    def _open_pool(self, worker_count: int) -> AbstractContextManager[WorkerPool]:
        return open_local_pool(worker_count)

    def _get_executor(self, max_workers: int) -> None:
        """Return None: Kedro's own loop can neither skip a node nor survive a dead worker."""

    def _run(
        self,
        pipeline: Pipeline,
        catalog: Catalog,
        hook_manager: PluginManager | None = None,
        run_id: str | None = None,
    ) -> None:
        for name in sorted(pipeline.all_outputs()):
            if isinstance(catalog.get(name), MemoryDataset):
                raise EvenbandError(f"{name} needs a catalog entry: workers share no memory.")
        fresh = catalog.load("params:fresh")
        nodes = [node for node in pipeline.nodes if fresh or not _is_stored(node, catalog)]
        duration_hook = getattr(hook_manager and hook_manager.hook, "after_worker_node_run", None)
        self.seconds: dict[str, float] = defaultdict(float)
        with self._open_pool(catalog.load("params:workers") or cpu_count()) as pool:
            counts = len(nodes), pool.count_workers(), len(pipeline.nodes) - len(nodes)
            logger.info("Running %d nodes on %d workers, and reusing %d", *counts)

            def save_result(node: Node, result: NodeResult) -> None:
                seconds, outputs = result
                self.seconds[node.name.rpartition(".")[2]] += seconds
                for name, value in outputs.items():
                    catalog.save(name, value)
                if duration_hook:
                    duration_hook(node=node, seconds=seconds)

            _run_nodes(Pipeline(nodes), catalog, pool, save_result)


class DaskRunner(PoolRunner):
    """Run the nodes on a Dask cluster whose workers share the project's directory.

    Parameters
    ----------
    address : str, optional
        The scheduler's address. Without one, a local cluster of `workers` processes is started.
    """

    def __init__(self, address: str | None = None, is_async: bool = False) -> None:
        if find_spec("distributed") is None:
            raise EvenbandError("DaskRunner needs Dask. Install the `dask` extra.")
        super().__init__(is_async)
        self._address = address

    def _open_pool(self, worker_count: int) -> AbstractContextManager[WorkerPool]:
        return open_dask_pool(self._address, worker_count, get_project_root())


def _run_nodes(
    pipeline: Pipeline,
    catalog: Catalog,
    pool: WorkerPool,
    save_result: Callable[[Node, NodeResult], None],
) -> None:
    """Run each node once its inputs are stored, the most expensive first."""
    sorter = TopologicalSorter(pipeline.node_dependencies)
    # Every node waits for ingestion, so that invalid data stops a run before any training.
    ingestion = {node for node in pipeline.nodes if "ingestion" in node.tags}
    for node in set(pipeline.nodes) - ingestion:
        sorter.add(node, *ingestion)
    sorter.prepare()
    costs = {node.name: _estimate_cost(node) for node in pipeline.nodes}
    ready: list[Node] = []
    running: dict[Future[NodeResult], Node] = {}
    fractions: dict[str, float] = {}
    with _show_progress(costs) as update_progress:
        while sorter.is_active():
            ready = sorted([*ready, *sorter.get_ready()], key=lambda n: (-costs[n.name], n.name))
            while ready and len(running) < pool.count_workers():
                node = ready.pop(0)
                # The driver saves the other outputs, which may be remote.
                stored = [n for n in node.outputs if isinstance(catalog.get(n), StoredResult)]
                running[pool.submit(node, {n: catalog[n] for n in [*node.inputs, *stored]})] = node
                fractions[node.name] = 0
            finished, _ = wait(running, _POLL_INTERVAL_SECONDS, FIRST_COMPLETED)
            for name, fraction in pool.poll_progress():
                fractions[name] = max(fractions[name], fraction)
            for future in finished:
                node = running.pop(future)
                try:
                    result = future.result()
                except pool.death_error:
                    result = 0, dict.fromkeys(node.outputs, _record_worker_death(node))
                save_result(node, result)
                sorter.done(node)
                fractions[node.name] = 1
            update_progress(fractions)


def _is_stored(node: Node, catalog: Catalog) -> bool:
    datasets = [catalog.get(name) for name in node.outputs]
    return all(isinstance(each, StoredResult) and each.is_reusable() for each in datasets)


def _estimate_cost(node: Node) -> int:
    dataset = node.name.partition(".")[0]
    row_count = DATASETS[dataset].row_count if dataset in DATASETS else _DEFAULT_ROW_COUNT
    return row_count * (
        _TRAINING_COST if node.name.endswith((".train", ".walk", ".forecast")) else 1
    )


def _record_worker_death(node: Node) -> Failure:
    """Return the failure of the node's method. Raise if every method depends on the node."""
    dataset, _, method = (node.namespace or "").partition(".")
    reason = f"each worker that ran {node.name} died, perhaps for lack of memory."
    if not method:
        raise EvenbandError(f"Stopping: {reason} Finished nodes are stored: run again to resume.")
    return record_failure(dataset, method, EvenbandError(reason))


@contextmanager
def _show_progress(costs: dict[str, int]) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yield a function that shows the nodes' completed fractions: as a bar, or else in the log."""
    label = TextColumn("{task.description}", markup=False)
    bar = Progress(BarColumn(), TaskProgressColumn(), label, transient=True)
    task = bar.add_task("", total=1)
    start_time = last_log_time = time.monotonic()

    def update_progress(fractions: dict[str, float]) -> None:
        nonlocal last_log_time
        completed = sum(costs[name] * each for name, each in fractions.items()) / sum(
            costs.values()
        )
        now = time.monotonic()
        status = "Running " + ", ".join(name for name, each in fractions.items() if each < 1)
        if completed > 0.01:
            remaining = timedelta(seconds=round((now - start_time) * (1 / completed - 1)))
            status = f"About {remaining} left. {status}"
        bar.update(task, completed=completed, description=status)
        if not bar.live.is_started and now - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = now
            logger.info("%.0f%% done. %s", 100 * completed, status)

    with bar if rich.get_console().is_terminal else nullcontext():
        yield update_progress
