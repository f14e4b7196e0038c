"""`kedro run` in a fork of a process that has the libraries imported, which saves seconds a run."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial


def kedro_run(directory, environment, arguments, log):
    """Nodes run in a thread of the driver, unless `arguments` name a runner."""
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = ["kedro", "run", *arguments]
    if not any(argument.startswith("--runner=") for argument in arguments):
        from evenband import runner

        runner.open_local_pool = open_thread_pool
    from kedro.framework.cli import main

    main()


@contextmanager
def open_thread_pool(worker_count):
    from evenband.benchmark.workers import WorkerPool, run_node

    with ThreadPoolExecutor(1) as thread:
        yield WorkerPool(partial(thread.submit, run_node), lambda: 1, death_error=())
