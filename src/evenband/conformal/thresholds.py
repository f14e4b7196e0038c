"""Mini-batch calibration: rules that turn a batch's scores into thresholds.

Scores have shape (..., rows). Each threshold is one of the scores, or a mean of them, so the
gradient flows through it.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from evenband.conformal.rank import compute_rank, get_min_calibration_size

ALL_ROWS = slice(None)


class ThresholdRule(Protocol):
    def min_rows(self, alpha: float) -> int:
        """Return the smallest batch that the rule can calibrate."""

    def __call__(self, scores: Tensor, alpha: float) -> tuple[Tensor, slice]:
        """Return the thresholds, and the rows that they apply to.

        Thresholds may have one extra leading axis, over which the loss is averaged.
        """


def _argsort(scores: Tensor) -> Tensor:
    """Return the indices that sort each batch. On the CPU, NumPy is faster than torch."""
    if scores.is_cpu:
        return torch.from_numpy(scores.detach().numpy().argsort())
    return scores.argsort()


@dataclass(frozen=True)
class LeaveOneOut:
    """Each row is calibrated on all the others. Thesis Algorithm 2.

    With k = ⌈B(1 − α)⌉, rows ranked above k get the k-th score, and the rest get the next one.
    """

    def min_rows(self, alpha: float) -> int:
        return get_min_calibration_size(alpha) + 1

    def __call__(self, scores: Tensor, alpha: float) -> tuple[Tensor, slice]:
        k = compute_rank(scores.shape[-1] - 1, alpha)
        order = _argsort(scores)
        above = order[..., k:]
        source = order[..., k : k + 1].expand_as(order).clone()
        source.scatter_(-1, above, order[..., k - 1 : k].expand_as(above))
        return scores.gather(-1, source), ALL_ROWS


@dataclass(frozen=True, eq=False)
class LeaveOneOutByGroup(LeaveOneOut):
    """Each row is calibrated on the other rows of its group, once for each column of groups.

    `codes` has the shape (columns, ..., rows). A group with too few rows in the batch is calibrated
    on the whole batch.
    """

    codes: Tensor

    def __call__(self, scores: Tensor, alpha: float) -> tuple[Tensor, slice]:
        # The rank of a row's threshold among the others, for each size of its group.
        ranks = [compute_rank(size - 1, alpha) for size in range(scores.shape[-1] + 1)]
        order = _argsort(scores).expand_as(self.codes)
        codes, regrouping = self.codes.gather(-1, order).sort(stable=True)
        order = order.gather(-1, regrouping)
        starts = torch.searchsorted(codes, codes)
        sizes = torch.searchsorted(codes, codes, right=True) - starts
        k = sizes.new_tensor(ranks)[sizes]
        positions = torch.arange(scores.shape[-1], device=scores.device) - starts
        is_supported = k < sizes
        indices = starts + (k - (positions >= k).long()) * is_supported
        pooled = super().__call__(scores, alpha)[0].expand_as(order).gather(-1, order)
        by_group = scores.expand_as(order).gather(-1, order.gather(-1, indices))
        return by_group.where(is_supported, pooled).gather(-1, order.argsort()), ALL_ROWS


@dataclass(frozen=True)
class SplitBatch:
    """The first half of the batch calibrates the second. Stutz et al. 2021."""

    def min_rows(self, alpha: float) -> int:
        return 2 * get_min_calibration_size(alpha)

    def __call__(self, scores: Tensor, alpha: float) -> tuple[Tensor, slice]:
        half = scores.shape[-1] // 2
        k = compute_rank(half, alpha)
        source = _argsort(scores[..., :half])[..., k - 1 : k]
        return scores.gather(-1, source), slice(half, None)


@dataclass(frozen=True)
class AllPairs:
    """Every other row's score is a threshold in turn, which trains all α at once. Colombo 2023."""

    def min_rows(self, alpha: float) -> int:
        return 2

    def __call__(self, scores: Tensor, alpha: float) -> tuple[Tensor, slice]:
        n = scores.shape[-1]
        rotations = torch.cat([scores, scores], -1).unfold(-1, n, 1)[..., 1:n, :]
        return rotations.movedim(-2, 0), ALL_ROWS


@dataclass(frozen=True)
class MeanOfOthers(AllPairs):
    """`AllPairs` in O(n), for a loss that is linear in the threshold."""

    def __call__(self, scores: Tensor, alpha: float) -> tuple[Tensor, slice]:
        return (scores.sum(-1, keepdim=True) - scores) / (scores.shape[-1] - 1), ALL_ROWS
