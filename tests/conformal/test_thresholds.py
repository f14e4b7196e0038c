import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from evenband.conformal.rank import compute_rank
from evenband.conformal.thresholds import AllPairs, LeaveOneOut, LeaveOneOutByGroup, SplitBatch

tied_scores = st.lists(st.integers(0, 12), min_size=40, max_size=70)
alphas = st.sampled_from([0.05, 0.1, 0.18, 0.5, 0.9])


@given(tied_scores, alphas)
def test_leave_one_out_equals_delete_and_sort(scores, alpha):
    k = compute_rank(len(scores) - 1, alpha)
    expected = [np.sort(np.delete(scores, i))[k - 1] for i in range(len(scores))]
    thresholds, _ = LeaveOneOut()(torch.tensor([scores], dtype=torch.float32), alpha)
    assert thresholds[0].tolist() == expected


@pytest.mark.parametrize("alpha", [0.1, 0.18, 0.5])
def test_leave_one_out_by_group_equals_delete_and_sort(rng, alpha):
    scores = rng.integers(30, size=(2, 60)).astype(float)
    codes = rng.choice(3, (2, 2, 60), p=[0.6, 0.35, 0.05])
    thresholds, _ = LeaveOneOutByGroup(torch.from_numpy(codes))(torch.from_numpy(scores), alpha)
    for column, batch, row in np.ndindex(codes.shape):
        others = np.delete(scores[batch], row)
        group = others[np.delete(codes[column, batch], row) == codes[column, batch, row]]
        group = group if compute_rank(len(group), alpha) <= len(group) else others
        assert thresholds[column, batch, row] == np.sort(group)[compute_rank(len(group), alpha) - 1]


def test_leave_one_out_covers_116_of_128(rng):
    scores = torch.from_numpy(rng.normal(size=(5, 128)))
    thresholds, _ = LeaveOneOut()(scores, 0.1)
    assert (scores <= thresholds).sum(-1).tolist() == [116] * 5


@given(tied_scores, alphas)
def test_split_calibrates_the_second_half_on_the_first(scores, alpha):
    half = len(scores) // 2
    threshold, rows = SplitBatch()(torch.tensor(scores, dtype=torch.float32), alpha)
    assert threshold.item() == sorted(scores[:half])[compute_rank(half, alpha) - 1]
    assert scores[rows] == scores[half:]


def test_all_pairs_gives_each_row_every_other_score():
    thresholds, _ = AllPairs()(torch.tensor([[1.0, 2, 3, 4]]), 0.1)
    assert thresholds[:, 0].T.sort().values.tolist() == [[2, 3, 4], [1, 3, 4], [1, 2, 4], [1, 2, 3]]


@pytest.mark.parametrize(("rule", "rows"), [(LeaveOneOut(), 10), (SplitBatch(), 18)])
def test_the_smallest_batch_has_a_threshold(rule, rows):
    assert rule.min_rows(0.1) == rows
    thresholds, _ = rule(torch.arange(float(rows)), 0.1)
    assert thresholds.min() == 8
