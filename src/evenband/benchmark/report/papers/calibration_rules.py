"""Leave-one-out against split calibration of the mini-batch. Thesis section 4.3.2."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from evenband.arrays import Floats
from evenband.core import progress
from evenband.methods.builtin import METHODS
from evenband.methods.interface import Setup
from evenband.reporting.style import REFERENCE_COLOUR, ResponsiveImage, get_colour, render_panels
from evenband.training.replicas import Replicas
from evenband.training.warm_up import compile_training_kernels

# The rule's label, the suffix of its method's name, and the factor on batch size and epochs.
_VARIANTS = (("leave-one-out", "", 1), ("split", "_sc", 1), ("split, doubled", "_sc", 2))


@dataclass(frozen=True)
class RuleRun:
    """One rule's training. `loss` is a mean over seeds, and over a doubled run's epoch pairs."""

    method: str
    rule: str
    batch_size: int
    epochs: int
    seconds: float
    loss: Floats


def compare_rules(data: Replicas, method: str, setup: Setup, epochs: int) -> list[RuleRun]:
    """Train `method` and its `_sc` variant on all training rows, for a fixed number of epochs."""

    def train(name: str, epochs: int, batch_size: int) -> Floats:
        changes = {"max_epochs": epochs, "batch_size": batch_size, "validation_share": 0}
        training = setup.training.model_copy(update=changes)
        history = METHODS[name].fit(data, replace(setup, training=training)).history
        assert history is not None
        return history.train_loss.mean(axis=0)

    compile_training_kernels()
    runs = []
    for i, (rule, suffix, factor) in enumerate(_VARIANTS):
        name, batch_size = method + suffix, factor * setup.training.batch_size
        start = time.perf_counter()
        with progress.map_to_range(i / len(_VARIANTS), (i + 1) / len(_VARIANTS)):
            loss = train(name, factor * epochs, batch_size).reshape(-1, factor).mean(axis=1)
        seconds = (time.perf_counter() - start) / len(data)
        runs.append(RuleRun(name, rule, batch_size, factor * epochs, seconds, loss))
    return runs


def plot_rule_losses(comparisons: Sequence[Sequence[RuleRun]]) -> ResponsiveImage:
    """Draw the thesis's Figure 4.3: a panel for each result of `compare_rules`."""

    def draw(figure: Figure, panels: list[Axes]) -> None:
        for axes, runs in zip(panels, comparisons, strict=True):
            epochs = np.arange(1, len(runs[0].loss) + 1)
            for run in runs:
                is_doubled = run.epochs > len(epochs)
                color, line_style = (
                    (REFERENCE_COLOUR, "--") if is_doubled else (get_colour(run.method), "-")
                )
                sns.lineplot(
                    x=epochs,
                    y=run.loss,
                    color=color,
                    ls=line_style,
                    lw=1.3,
                    label=run.rule,
                    ax=axes,
                )
            # The first epochs are mostly the crossing penalty, and would flatten the rest.
            late_losses = np.concatenate([run.loss[len(epochs) // 30 :] for run in runs])
            pad = 0.05 * np.ptp(late_losses)
            axes.set_ylim(late_losses.min() - pad, late_losses.max() + pad)
            axes.set(title=runs[0].method, xlabel="Epoch", ylabel="Training loss")

    return render_panels(draw, (1, len(comparisons)), 4.2)
