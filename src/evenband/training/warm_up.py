"""Compiles the training kernels ahead of a timed fit."""

from functools import cache

import numpy as np

from evenband.core import progress
from evenband.training.objectives import SquaredError
from evenband.training.replicas import Replicas
from evenband.training.scaling import Scaling
from evenband.training.settings import TrainingSettings
from evenband.training.trainer import Trainer


@cache
def compile_training_kernels() -> None:
    """Train for one step, which compiles the kernels or loads them from numba's cache."""
    x, y = np.zeros((2, 1)), np.zeros(2)
    data = Replicas(x, np.arange(2)[None], y[None], [Scaling.fit(x, y)], [0])
    with progress.map_to_range(0, 0):
        Trainer(SquaredError(), 1, TrainingSettings()).fit_epochs(data, np.array([1]))
