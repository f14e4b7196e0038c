"""Networks that map the first stage's meta-features to a distribution for each row."""

import numpy as np

from evenband.arrays import Floats
from evenband.core.parallel import map_in_threads
from evenband.methods.auto.fitting.first_stage import CrossFit
from evenband.methods.auto.fitting.folds import SMALL_TABLE_ROWS, Folds
from evenband.methods.auto.fitting.losses import OUTPUT_GAIN, CensoredLikelihood
from evenband.methods.auto.fitting.network import create_stack
from evenband.methods.auto.learners import DenseEnsemble
from evenband.methods.auto.target import TargetScale
from evenband.training.history import History
from evenband.training.settings import TrainingSettings
from evenband.training.trainer import train

# The log of the components' initial scale, relative to the blend's error.
_INITIAL_LOG_SCALE = -0.7
# An ensemble is retained if its log likelihood is within this tolerance of the maximum.
_LOSS_TOLERANCE, _LOSS_TOLERANCE_PER_ROW = 5.0, 0.003
_MIN_RAMP_ROWS, _MAX_SCALED_ERROR = 3000, 1e3


def fit_second_stage(
    first_stage: CrossFit,
    scale: TargetScale,
    y: Floats,
    folds: Folds,
    component_count: int,
) -> tuple[DenseEnsemble, History]:
    """Fit a cross-validated ensemble per input subset, and return those of highest likelihood."""
    error, row_count = first_stage.stage.blend.error, len(y)
    intervals = np.array(scale.compute_censoring_intervals(y, error / 4))
    low, high = ((intervals - first_stage.blend) / error).clip(
        -_MAX_SCALED_ERROR, _MAX_SCALED_ERROR
    )
    # Where the transform compresses the target, a latent error is larger in target units.
    weight = folds.weights * np.sqrt(scale.compute_derivative(first_stage.blend))
    cells = np.column_stack([low, high, weight / weight.mean()])
    centres = np.linspace(-0.5, 0.5, component_count) * (component_count > 1)
    start = np.r_[np.zeros(component_count), centres, np.full(component_count, _INITIAL_LOG_SCALE)]
    loss = CensoredLikelihood(cells, start)
    settings = _choose_settings(row_count)

    def fit_ensemble(columns: slice) -> tuple[DenseEnsemble, History]:
        training, holdout = folds.replicas(
            first_stage.inputs[:, columns], np.arange(row_count, dtype=float)
        )
        stack = create_stack(loss, len(start), training, settings)
        epochs = np.full(len(folds), settings.max_epochs)
        history = train(stack, training, settings, epochs, holdout, anneal=True)
        dense = DenseEnsemble.from_layers(stack.get_layers())
        dense.weights[-1] *= OUTPUT_GAIN
        dense.biases[-1] = OUTPUT_GAIN * dense.biases[-1] + start
        return dense, history

    subsets = _list_input_subsets(first_stage)
    ensembles, histories = zip(*map_in_threads(fit_ensemble, subsets), strict=True)
    losses = np.array(
        [row_count * np.nanmin(run.validation_loss, axis=1).mean() for run in histories]
    )
    selected = np.flatnonzero(
        losses < losses.min() + max(_LOSS_TOLERANCE, _LOSS_TOLERANCE_PER_ROW * row_count)
    )
    # Pad each ensemble with zero weights for the inputs that it does not use.
    column_count = max(subsets[i].stop for i in selected)
    for i in selected:
        padding = subsets[i].start, column_count - subsets[i].stop
        ensembles[i].weights[0] = np.pad(ensembles[i].weights[0], [(0, 0), padding, (0, 0)])
    return DenseEnsemble.concatenate([ensembles[i] for i in selected]), histories[selected[0]]


def _choose_settings(row_count: int) -> TrainingSettings:
    if row_count < SMALL_TABLE_ROWS:
        return TrainingSettings(
            max_epochs=50,
            patience=15,
            batch_size=max(row_count // 12, 16),
            learning_rate=2.5e-2,
            weight_decay=4 / row_count,
            hidden=(64, 64),
            dropout=0.1,
        )
    return TrainingSettings(
        max_epochs=int(np.clip(3200 / np.sqrt(row_count), 12, 32)),
        patience=7,
        batch_size=min(row_count // 10, 384),
        learning_rate=1e-2,
        weight_decay=1e-5,
        hidden=(64, 64),
        dropout=0.05,
    )


def _list_input_subsets(first_stage: CrossFit) -> list[slice]:
    """Return the candidate column ranges of the inputs.

    A large table adds a candidate with the ramps. A small one would overfit those, and adds a
    candidate without the meta-features.
    """
    (row_count, column_count) = first_stage.inputs.shape
    without_ramps = slice(0, first_stage.n_plain)
    if row_count < _MIN_RAMP_ROWS:
        return [without_ramps, slice(len(first_stage.stage.meta_centre), first_stage.n_plain)]
    return (
        [without_ramps, slice(0, column_count)]
        if column_count > first_stage.n_plain
        else [without_ramps]
    )
