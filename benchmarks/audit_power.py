"""How often the audit names an under-covered label, and how often it names one wrongly.

Usage: python benchmarks/audit_power.py [RUNS]
"""

import sys

import numpy as np
import pandas as pd

from evenband.evaluation.auditing.diagnosis import diagnose_misses
from evenband.evaluation.auditing.findings import MAX_HEADLINE_SHORTFALLS
from evenband.evaluation.auditing.shortfalls import Ranking

# The number of labels, and the rows of each label but the first, which has 60.
SCENARIOS = [(3, 30), (3, 60), (8, 60), (20, 20), (20, 60), (20, 300)]


def simulate_audit(
    seed: int, label_count: int, label_rows: int, coverage: float, use_time: bool = False
) -> Ranking:
    """Audit a table in which town 0 has this `coverage`, and the other towns 90%."""
    rng = np.random.default_rng(seed)
    town = rng.permutation(
        np.repeat(np.arange(label_count), [60] + [label_rows] * (label_count - 1))
    )
    row_count = len(town)
    frame = pd.DataFrame(
        {
            "town": pd.Categorical([f"town {code:02}" for code in town]),
            "garden": pd.Categorical(rng.random(row_count) < 0.4),
            "rooms": rng.integers(1, 7, row_count).astype(float),
            "area": rng.uniform(40, 200, row_count),
            "width": rng.lognormal(size=row_count),
        }
    )
    is_missed = rng.random(row_count) > np.where(town == 0, coverage, 0.9)
    sides = is_missed * rng.choice([-1, 1], row_count)
    times = np.arange(float(row_count)) if use_time else None
    return diagnose_misses(frame, sides, 90, seed, list(frame)[:-1], ["width"], times).ranking


def is_label_in_headline(ranking: Ranking) -> bool:
    shortfalls = ranking.shortfalls[: min(ranking.severe_count, MAX_HEADLINE_SHORTFALLS)]
    return any("town = town 00" in str(shortfall) for shortfall in shortfalls)


def main(run_count: int) -> None:
    print("| Labels | Rows of each other label | Named at 65% | Any shortfall at 90% |")
    print("|---|---|---|---|")
    for index, scenario in enumerate(SCENARIOS):
        seeds = range(index * run_count, (index + 1) * run_count)
        power = np.mean([is_label_in_headline(simulate_audit(s, *scenario, 0.65)) for s in seeds])
        alarms = np.mean([bool(simulate_audit(s, *scenario, 0.9).shortfalls) for s in seeds])
        print(f"| {scenario[0]} | {scenario[1]} | {power:.1%} | {alarms:.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 500)
