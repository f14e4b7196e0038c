"""Where a fresh benchmark under the thesis's protocol spends its time.

    python benchmarks/pipeline_shares.py DATASETS SEEDS

Times are in core-seconds. Whatever is not inside a node counts against the pipeline on every core:
start-up, storage, MLflow, and waiting for the last node.
"""

import sys
import time
from pathlib import Path

if __name__ == "__main__":
    start = time.perf_counter()
    from joblib import cpu_count
    from kedro.framework.session import KedroSession
    from kedro.framework.startup import bootstrap_project

    bootstrap_project(Path.cwd())
    from evenband.runner import PoolRunner

    runner, params = PoolRunner(), {"datasets": sys.argv[1], "seeds": sys.argv[2], "fresh": True}
    with KedroSession.create(env="thesis", runtime_params=params) as session:
        session.run(pipeline_names=["benchmark"], runner=runner)

    wall = time.perf_counter() - start
    total = wall * cpu_count()
    seconds = runner.seconds | {"outside nodes": total - sum(runner.seconds.values())}
    print(f"\n{wall:.0f} s on {cpu_count()} cores")
    for step, step_seconds in sorted(seconds.items(), key=lambda item: -item[1]):
        print(f"{step:>15} {step_seconds:8.1f} {step_seconds / total:7.1%}")
