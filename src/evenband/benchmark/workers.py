"""The worker processes that run nodes: loky's on this machine, or a Dask cluster's.

Workers share `data/` with the driver, so they load and save stored results themselves.
"""

import logging
import os
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from joblib.externals.loky.backend import get_context
from kedro.io import AbstractDataset
from kedro.pipeline import Node
from threadpoolctl import threadpool_limits

from evenband.benchmark.code_hash import CodeHasher
from evenband.core import progress
from evenband.core.startup import configure_garbage_collection
from evenband.errors import EvenbandError

logger = logging.getLogger(__name__)

Datasets = dict[str, AbstractDataset[Any, Any]]
NodeResult = tuple[float, dict[str, Any]]
"""A node's duration in seconds, and the outputs that the driver must save."""

_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"
)
_PIPELINE_MODULE = "evenband.pipeline_registry"
_PROGRESS_INTERVAL_SECONDS = 0.2
_DASK_TIMEOUT_SECONDS = 60
# A Dask worker may have several threads, but a node's timings need exclusive use of the process.
_NODE_LOCK = threading.Lock()

# In a loky worker, the queue of log records and progress to the driver.
_driver_queue: Any = None


@dataclass(frozen=True)
class WorkerPool:
    """Workers that run nodes.

    A future from `submit` raises `death_error` if every worker that ran its node died.
    `poll_progress` returns the new pairs of a node's name and its completed fraction.
    """

    submit: Callable[[Node, Datasets], Future[NodeResult]]
    count_workers: Callable[[], int]
    death_error: type[Exception]
    poll_progress: Callable[[], Iterable[tuple[str, float]]] = list


def run_node(node: Node, datasets: Datasets) -> NodeResult:
    """Load a node's inputs, run it, and save those of its outputs that are in `datasets`."""
    last_report_time = 0.0

    def report_progress(fraction: float) -> None:
        nonlocal last_report_time
        if _driver_queue and time.monotonic() - last_report_time > _PROGRESS_INTERVAL_SECONDS:
            last_report_time = time.monotonic()
            _driver_queue.put((node.name, fraction))

    inputs = {name: datasets[name].load() for name in node.inputs}
    with progress.use_listener(report_progress), threadpool_limits(1):
        start_time = time.perf_counter()
        outputs = node.run(inputs)
        seconds = time.perf_counter() - start_time
    for name in node.outputs:
        if name in datasets:
            datasets[name].save(outputs.pop(name))
    return seconds, outputs


@contextmanager
def open_local_pool(worker_count: int) -> Iterator[WorkerPool]:
    """Run nodes in local processes. Each has its own executor, so its death affects one node."""
    context = get_context("loky")
    queue = context.Queue()
    worker_end, driver_end = context.Pipe(duplex=False)
    create_executor = partial(
        ProcessPoolExecutor,
        max_workers=1,
        initializer=_initialize_worker,
        initargs=(queue, worker_end),
        env=_SINGLE_THREAD_ENVIRONMENT,
    )
    executors: dict[int, ProcessPoolExecutor] = defaultdict(create_executor)

    def run_with_retry(node: Node, datasets: Datasets) -> NodeResult:
        thread_id = threading.get_ident()
        with suppress(BrokenProcessPool):
            return executors[thread_id].submit(run_node, node, datasets).result()
        if driver_end.closed:
            raise BrokenProcessPool("The driver is shutting down.")
        logger.warning("A worker process died. Retrying %s in a new one", node.name)
        del executors[thread_id]
        return executors[thread_id].submit(run_node, node, datasets).result()

    def poll_progress() -> Iterator[tuple[str, float]]:
        while not queue.empty():
            if isinstance(message := queue.get(), logging.LogRecord):
                logging.getLogger(message.name).handle(message)
            else:
                yield message

    # loky replaces a worker whose memory has grown, and then warns of a leak.
    warnings.filterwarnings("ignore", "A worker stopped while some jobs")
    with ThreadPoolExecutor(worker_count) as threads, driver_end:

        def submit(node: Node, datasets: Datasets) -> Future[NodeResult]:
            return threads.submit(run_with_retry, node, datasets)

        yield WorkerPool(submit, lambda: worker_count, BrokenProcessPool, poll_progress)


def _initialize_worker(queue: Any, connection: Connection) -> None:
    """Send the log and progress to `queue`, and exit when the driver closes `connection`."""
    global _driver_queue
    _driver_queue = queue
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_when_closed, args=(connection,), daemon=True).start()
    configure_garbage_collection()
    package_logger = logging.getLogger("evenband")
    package_logger.handlers, package_logger.propagate = [QueueHandler(queue)], False
    # The driver reports a node's error itself.
    logging.getLogger("kedro.pipeline.node").disabled = True


def _exit_when_closed(connection: Connection) -> None:
    with suppress(EOFError):
        connection.recv()
    os._exit(1)


@contextmanager
def open_dask_pool(address: str | None, worker_count: int, project: Path) -> Iterator[WorkerPool]:
    """Run nodes on the scheduler at `address`, or else on a local cluster.

    Dask itself forwards the log, and reschedules the node of a worker that dies.
    """
    from distributed import Client, KilledWorker, LocalCluster

    with ExitStack() as stack:
        cluster = address or stack.enter_context(
            LocalCluster(
                n_workers=worker_count,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                memory_limit=0,
                silence_logs=logging.ERROR,
            )
        )
        try:
            client = stack.enter_context(Client(cluster, set_as_default=False))
        except (OSError, ValueError) as error:
            raise EvenbandError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
        client.forward_logging("evenband")

        def count_workers() -> int:
            try:
                client.wait_for_workers(1, timeout=_DASK_TIMEOUT_SECONDS)
                return max(len(client.nthreads()), 1)
            except OSError as error:
                raise EvenbandError(
                    "The Dask cluster has no workers, or is unreachable. Finished nodes are "
                    "stored: run again to resume."
                ) from error

        marker = stack.enter_context(tempfile.NamedTemporaryFile(dir=project / "data", prefix="."))
        run = partial(
            _run_on_dask, project, Path(marker.name), CodeHasher().hash_modules(_PIPELINE_MODULE)
        )
        submit = partial(client.get_executor(pure=False).submit, run)
        yield WorkerPool(submit, count_workers, KilledWorker)


def _run_on_dask(
    project: Path, marker: Path, code_hash: str, node: Node, datasets: Datasets
) -> NodeResult:
    with _NODE_LOCK:
        _initialize_dask_worker(project, marker, code_hash)
        return run_node(node, datasets)


@cache
def _initialize_dask_worker(project: Path, marker: Path, code_hash: str) -> None:
    """Check, once for each run, that this worker has the driver's files and code version."""
    if not marker.exists():
        raise EvenbandError(f"A worker cannot access {marker.parent}. Mount it at that path.")
    if CodeHasher().hash_modules(_PIPELINE_MODULE) != code_hash:
        raise EvenbandError(
            "A worker has another version of evenband or of a library than this machine. "
            "Install the same requirements on both, and restart the workers."
        )
    os.environ.update(_SINGLE_THREAD_ENVIRONMENT)
    sys.path.append(str(project / "src"))
