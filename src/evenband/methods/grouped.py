"""Conformal training with Mondrian calibration: each mini-batch is calibrated by group."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from evenband.arrays import Floats
from evenband.conformal.thresholds import LeaveOneOut, LeaveOneOutByGroup
from evenband.methods.interface import Fit, Setup
from evenband.methods.network_predictor import NetworkPredictor
from evenband.methods.neural import ConformalTraining
from evenband.training.objectives import Conformal, Objective
from evenband.training.replicas import Replicas


@dataclass(frozen=True)
class GroupedConformalTraining(ConformalTraining):
    """`LeaveOneOutByGroup` replaces `rule` if the rows have groups of `coverage_by`."""

    def fit(self, data: Replicas, setup: Setup) -> Fit:
        if data.coverage_codes is None:
            return super().fit(data, setup)
        base = Conformal(self.family, self.rule, self.loss, setup.alpha, self.crossing_penalty)
        objective = _GroupedObjective(base, data.coverage_codes.astype("float32"))
        networks, history = setup.trainer(objective, self.n_outputs, self.network).fit(data)
        return Fit([NetworkPredictor((network,), self.family) for network in networks], history)


class _GroupedObjective(Objective):
    """`base`, calibrated by the group codes that the trainer appends to each row's outputs."""

    row_constants: Floats

    def __init__(self, base: Conformal, codes: Floats) -> None:
        self._base, self.row_constants = base, codes

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        outputs, codes = outputs.tensor_split([-self.row_constants.shape[1]], dim=-1)
        rule = LeaveOneOutByGroup(codes.detach().movedim(-1, 0).to(torch.int64))
        return replace(self._base, rule=rule)(outputs, y)

    def min_rows(self) -> int:
        return LeaveOneOut().min_rows(self._base.alpha)
