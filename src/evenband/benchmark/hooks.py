"""Kedro hooks that lock the project, track a run in MLflow and print its summary."""

import atexit
import logging
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import rich
from filelock import FileLock, Timeout
from kedro.framework.context import KedroContext
from kedro.framework.hooks import hook_impl
from kedro.framework.project import pipelines
from kedro.io import DataCatalog
from kedro.pipeline import Pipeline
from rich import box
from rich.table import Table

from evenband.benchmark.catalog import StoredResult
from evenband.benchmark.packaging import Package
from evenband.benchmark.parameters import ConfigLoader, get_current_parameters
from evenband.benchmark.records import Failure
from evenband.benchmark.report.page import SUMMARY_TITLES, build_results_table, format_summary
from evenband.benchmark.report.ranking import select_method
from evenband.benchmark.scoring import DatasetResults
from evenband.errors import EvenbandError
from evenband.tracking.store import TrackingError, use_mlflow

if TYPE_CHECKING:
    from evenband.benchmark.tracked_run import TrackedRun

logger = logging.getLogger(__name__)

# The catalog's pages, and their names in MLflow.
_PAGES = {"report_page": "report.html", "figures_page": "figures.html"}


class ProjectLockHooks:
    """Give the config loader the project's path, and hold a file lock on it during a run.

    Concurrent runs would mix their reports. The operating system releases a killed run's lock.
    """

    _lock: FileLock | None = None

    @hook_impl
    def after_context_created(self, context: KedroContext) -> None:
        if isinstance(context.config_loader, ConfigLoader):
            context.config_loader.project_directory = Path(context.project_path)

    @hook_impl(wrapper=True, tryfirst=True)
    def before_pipeline_run(self, run_params: dict[str, Any]) -> Generator[None]:
        self._release_lock()
        (data_directory := Path(run_params["project_path"]) / "data").mkdir(exist_ok=True)
        self._lock = FileLock(data_directory / ".run.lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            logger.info("Another run is using this folder. Waiting for it to finish")
            self._lock.acquire()
        try:
            yield
        except BaseException:
            self._release_lock()
            raise

    @hook_impl(wrapper=True, tryfirst=True)
    def after_pipeline_run(self) -> Generator[None]:
        try:
            yield
        finally:
            self._release_lock()

    @hook_impl(trylast=True)
    def on_pipeline_error(self) -> None:
        self._release_lock()

    def _release_lock(self) -> None:
        if self._lock is not None:
            self._lock.release()


class TrackingHooks:
    """Track every Kedro run in MLflow, from the driver process alone.

    A run continues if MLflow is unavailable. Its results are stored, and it ends with an error.
    """

    _run: "TrackedRun | None" = None

    @hook_impl(wrapper=True)
    def before_pipeline_run(
        self, run_params: dict[str, Any], pipeline: Pipeline
    ) -> Generator[None]:
        """Start the run before the other hooks, since Kedro does not report their errors."""
        try:
            self._start_run(run_params, pipeline)
        except TrackingError as error:
            logger.warning("%s. The run goes on, and will try again at its end.", error)
        # Kedro calls no hook on Ctrl-C.
        atexit.register(self._finish_run, "KILLED")
        try:
            yield
        except Exception as error:
            self.on_pipeline_error(error)
            raise

    @hook_impl(wrapper=True)
    def after_pipeline_run(
        self, run_params: dict[str, Any], pipeline: Pipeline, catalog: DataCatalog
    ) -> Generator[None]:
        try:
            with use_mlflow():
                self._log_run(self._run or self._start_run(run_params, pipeline), pipeline, catalog)
        except TrackingError as error:
            self._run = None
            yield
            raise TrackingError(
                f"{error}. The results are stored: run again to track them, without training."
            ) from error
        yield

    @hook_impl
    def on_pipeline_error(self, error: Exception) -> None:
        self._finish_run("FAILED", f"{type(error).__name__}: {error}"[:2000])

    def _start_run(self, run_params: dict[str, Any], pipeline: Pipeline) -> "TrackedRun":
        # MLflow is slow to import, so only a run imports it.
        from evenband.benchmark.tracked_run import TrackedRun

        pipeline_names = run_params["pipeline_names"] or ["benchmark"]
        name = "+".join(pipeline_names).replace("__default__", "benchmark")
        if run_params["env"]:
            name += f" ({run_params['env']})"
        all_nodes = {node.name for key in pipeline_names for node in pipelines[key].nodes}
        selected_nodes = {node.name for node in pipeline.nodes}
        if selected_nodes < all_nodes:
            name = f"{len(selected_nodes)} of {len(all_nodes)} nodes of {name}"
        is_complete = selected_nodes >= {node.name for node in pipelines["benchmark"].nodes}
        project = Path(run_params["project_path"])
        with use_mlflow():
            self._run = TrackedRun(project, name, is_complete, get_current_parameters())
        return self._run

    def _log_run(self, run: "TrackedRun", pipeline: Pipeline, catalog: DataCatalog) -> None:
        datasets = _load_results(pipeline, catalog)
        tables = {name for name in pipeline.datasets() if name.endswith(".table")}
        tables |= {f"{results.name}.table" for results in datasets}
        run.log_tables([catalog.load(name) for name in sorted(tables)])
        for results in datasets:
            run.log_dataset(results, _load_packages(results, catalog))
        if "results_table" in pipeline.outputs():
            run.log_text(build_results_table(datasets).to_csv(index=False), "results.csv")
        for page in _PAGES.keys() & pipeline.outputs():
            run.log_text(catalog.load(page), _PAGES[page])
        if failures := _collect_failures(pipeline, catalog):
            run.finish("FAILED", "\n\n".join(str(failure)[:200] for failure in failures))
        else:
            run.finish("FINISHED")
        self._run = None

    def _finish_run(self, status: str, note: str = "") -> None:
        """Close the run. A tracking error must not hide the reason why it is ending."""
        run, self._run = self._run, None
        if run is not None:
            with suppress(TrackingError), use_mlflow():
                run.finish(status, note)


class SummaryHooks:
    """End the log with a table of results, each dataset's choice, and where the report is."""

    @hook_impl(trylast=True)
    def after_pipeline_run(self, pipeline: Pipeline, catalog: DataCatalog) -> None:
        """Raise any method's failure last, once everything else is done and logged."""
        console = rich.get_console()
        print_text = partial(console.print, markup=False, highlight=False)
        datasets = [results for results in _load_results(pipeline, catalog) if results.curves]
        if datasets:
            console.print(_build_summary_table(datasets))
        for selection in filter(None, map(select_method, datasets)):
            print_text(str(selection))
        for name in ("results_table", *_PAGES):
            if name in pipeline.outputs():
                path = catalog[name]._describe().get("filepath", name)
                print_text(f"{'Report' if name in _PAGES else 'Results'}: {path}", soft_wrap=True)
        if failures := _collect_failures(pipeline, catalog):
            raise EvenbandError("\n".join(map(str, failures)))


def _build_summary_table(datasets: list[DatasetResults]) -> Table:
    caption = "Means over seeds, best first. The lowest adjusted score decides."
    table = Table("Dataset", "Method", box=box.SIMPLE_HEAD, caption=caption, padding=(0, 0, 0, 1))
    for title in SUMMARY_TITLES:
        table.add_column(title.replace(" ", "\n"), justify="right")
    for results in datasets:
        for method, cells in format_summary(results).items():
            table.add_row(results.name, method, *cells)
        table.add_section()
    return table


def _load_results(pipeline: Pipeline, catalog: DataCatalog) -> list[DatasetResults]:
    """Return the results that the run made or reported on, in the order of `datasets`."""
    names = [f"{dataset}.results" for dataset in catalog.load("params:datasets")]
    return [catalog.load(name) for name in names if name in pipeline.datasets()]


def _load_packages(results: DatasetResults, catalog: DataCatalog) -> dict[str, Package]:
    """Return the saved model of each method that has one, where it is still stored."""
    names = {method: f"{results.name}.{method}.package" for method in results.saved_methods}
    return {method: catalog.load(name) for method, name in names.items() if catalog.exists(name)}


def _collect_failures(pipeline: Pipeline, catalog: DataCatalog) -> list[Failure]:
    failures: dict[Failure, None] = {}
    for name in sorted(pipeline.datasets()):
        if isinstance(dataset := catalog.get(name), StoredResult) and dataset.has_failure():
            failures |= dict.fromkeys(dataset.load().failures)
    return list(failures)
