"""Q-CTR, AQ-CTR and CHR in plain PyTorch: one model, one loop. The speed baseline."""

import math

import torch
from torch import Tensor, nn

ALPHA, BATCH_SIZE = 0.1, 128


def compute_pinball_loss(prediction: Tensor, y: Tensor, level: float) -> Tensor:
    error = y - prediction
    return torch.maximum(level * error, (level - 1) * error)


def compute_thresholds(lo: Tensor, hi: Tensor, y: Tensor) -> Tensor:
    """Return each row's leave-one-out threshold."""
    scores = torch.maximum(lo - y, y - hi)
    k = math.ceil(len(y) * (1 - ALPHA))
    ordered = scores.sort().values
    return torch.where(scores > ordered[k - 1], ordered[k - 1], ordered[k])


def compute_aq_ctr_loss(outputs: Tensor, y: Tensor) -> Tensor:
    lo, hi, beta = outputs[:, 0], outputs[:, 1], (ALPHA - 1e-3) * outputs[:, 2].tanh()
    r = compute_thresholds(lo, hi, y)
    lower, upper = lo - r, hi + r
    misses = (lower - y).relu() / (ALPHA - beta) + (y - upper).relu() / (ALPHA + beta)
    return (upper - lower + 2 * misses).mean() + 100 * (lo - hi).relu().mean()


def compute_q_ctr_loss(outputs: Tensor, y: Tensor) -> Tensor:
    lo, hi = outputs[:, 0], outputs[:, 1]
    r = compute_thresholds(lo, hi, y)
    loss = compute_pinball_loss(lo - r, y, ALPHA / 2) + compute_pinball_loss(
        hi + r, y, 1 - ALPHA / 2
    )
    return loss.mean() + 100 * (lo - hi).relu().mean()


def compute_quantile_grid_loss(outputs: Tensor, y: Tensor) -> Tensor:
    levels = torch.arange(1, 100) / 100
    error = y[:, None] - outputs
    return torch.maximum(levels * error, (levels - 1) * error).mean()


LOSSES = {
    "q_ctr": (compute_q_ctr_loss, 2),
    "aq_ctr": (compute_aq_ctr_loss, 3),
    "chr": (compute_quantile_grid_loss, 99),
}
"""Each method's loss function and output count."""


def train(x: Tensor, y: Tensor, epochs: int, method: str) -> int:
    """Train on four fifths of the rows, validate on the rest, and return the steps taken."""
    loss_function, n_outputs = LOSSES[method]
    holdout_count = len(y) // 5
    network = nn.Sequential(
        *(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Dropout(0.1)),
        *(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1)),
        nn.Linear(64, n_outputs),
    )
    optimiser = torch.optim.Adam(network.parameters(), 5e-4, weight_decay=1e-6)
    steps = 0
    for _ in range(epochs):
        network.train()
        for batch in (holdout_count + torch.randperm(len(y) - holdout_count)).split(BATCH_SIZE):
            if len(batch) >= 1 / ALPHA:
                optimiser.zero_grad()
                loss_function(network(x[batch]), y[batch]).backward()
                optimiser.step()
                steps += 1
        network.eval()
        with torch.no_grad():
            # One pass over all the validation rows, which is cheaper than mini-batches.
            loss_function(network(x[:holdout_count]), y[:holdout_count]).item()
    return steps
