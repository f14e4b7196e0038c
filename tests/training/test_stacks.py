"""The fused and the vectorised stacks, against one plain PyTorch model at a time."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from evenband.benchmark.datasets.splits import SplitSettings, build_replicas, split_table
from evenband.benchmark.datasets.table import Table
from evenband.training import fused
from evenband.training.fused import FusedStack
from evenband.training.networks import build_mlp
from evenband.training.objectives import Objective
from evenband.training.settings import TrainingSettings
from evenband.training.shuffling import Shuffler
from evenband.training.stack import TorchStack, extract_layers, load_layers

BATCH_SIZE = 128


class MultiOutputSquaredError(Objective):
    def __call__(self, outputs, y):
        return (outputs - y[..., None]).square().mean((1, 2))


class RecordingObjective(Objective):
    def __call__(self, outputs, y):
        self.outputs = outputs.detach()
        return outputs.sum((1, 2))


def make_replicas(rng, features, offset=0.0):
    x = offset + rng.normal(size=(1000, features))
    x[::7, 0] = np.nan
    table = Table("toy", x, rng.normal(size=1000))
    return build_replicas(table, [split_table(table, s, SplitSettings()) for s in range(3)])


def gather_features(data, replica, rows):
    features = data.scalings[replica].transform_features(data.x[rows])
    return torch.tensor(features, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fused", "torch"])
@pytest.mark.parametrize(
    ("features", "hidden", "n_outputs", "offset"),
    [(5, (64, 64), 2, 0), (280, (64, 64), 99, 0), (3, (7, 20, 5), 1, 1e9), (4, (), 3, 0)],
)
def test_steps_equal_plain_pytorch(kind, features, hidden, n_outputs, offset, rng):
    torch.manual_seed(0)
    data = make_replicas(rng, features, offset)
    settings = TrainingSettings(hidden=hidden, dropout=0, weight_decay=0.01)
    reference_networks = [build_mlp(features, n_outputs, hidden, 0) for _ in range(3)]
    networks = deepcopy(reference_networks)
    if kind == "fused":
        stack = FusedStack(extract_layers(networks), MultiOutputSquaredError(), data, settings)
    else:
        stack = TorchStack(networks, MultiOutputSquaredError(), data, settings, "cpu")
    optimisers = [
        torch.optim.Adam(n.parameters(), 5e-4, weight_decay=0.01) for n in reference_networks
    ]
    shuffler = Shuffler(data)
    for step, active in enumerate(map(np.array, [[0, 1, 2]] * 3 + [[0, 2]] * 3)):
        batch = slice(40 * step, 40 * step + (BATCH_SIZE if step % 2 else 37))
        losses = stack.train_epoch(active, [(batch, 5e-4)])
        stack.save_checkpoint(active)
        for i, rows, y, loss in zip(active, *shuffler.shuffle(active), losses, strict=True):
            optimisers[i].zero_grad()
            outputs = reference_networks[i](gather_features(data, i, rows[batch]))
            expected_loss = (outputs - torch.tensor(y[batch, None])).square().mean()
            assert loss == pytest.approx(expected_loss.item(), rel=1e-4)
            expected_loss.backward()
            optimisers[i].step()
    expected = torch.stack(
        [reference_networks[i](gather_features(data, i, data.rows[i])) for i in active]
    )
    outputs = torch.as_tensor(stack.predict(active, data.rows[active]))
    torch.testing.assert_close(outputs, expected, atol=1e-4, rtol=0)
    if kind == "fused":
        load_layers(networks, stack.get_layers())
    else:
        stack.load_networks()
    for actual, reference in zip(networks, reference_networks, strict=True):
        torch.testing.assert_close(actual.state_dict(), reference.state_dict(), atol=2e-5, rtol=0)


def test_fused_dropout_is_independent_at_its_rate_and_backpropagates_the_same_mask(rng):
    data, active = make_replicas(rng, 4), np.arange(3)
    # Every hidden unit is 1 and feeds one output, so the outputs show the mask.
    network = build_mlp(4, 64, [64], 0.1)
    with torch.no_grad():
        network[0].weight.zero_(), network[0].bias.fill_(1), network[3].weight.copy_(torch.eye(64))
    settings = TrainingSettings(hidden=(64,), weight_decay=0)
    objective = RecordingObjective()
    stack = FusedStack(extract_layers([network] * 3), objective, data, settings)

    def draw():
        stack._moments[:] = 0
        stack.train_epoch(active, [(slice(BATCH_SIZE), 0.0)])
        return objective.outputs

    draws = torch.stack([draw() for _ in range(20)])
    np.testing.assert_allclose(draws.unique(), [0, 1 / 0.9])
    dropped = (draws == 0).double()
    # The standard errors are 0.0004 and 0.00015.
    assert dropped.mean() == pytest.approx(0.1, abs=0.002)
    for axis in range(4):
        assert (dropped * dropped.roll(1, axis)).mean() == pytest.approx(0.01, abs=0.0008)

    outputs = draw()
    first_moment_of_hidden_biases = stack._moments[:, 0, 4 * 64 : 5 * 64]
    np.testing.assert_allclose(
        first_moment_of_hidden_biases, 0.1 * outputs.detach().sum(1), rtol=1e-5
    )


def test_replicas_train_the_same_in_any_grouping(rng, monkeypatch):
    data, results = make_replicas(rng, 4), []
    layers = extract_layers([build_mlp(4, 2, (64, 64), 0.1) for _ in range(3)])
    schedule = [(slice(0, 128), 1e-3), (slice(128, 150), 2e-3)]
    for state_size in (1, 2**30):
        monkeypatch.setattr(fused, "_GROUP_STATE_SIZE", state_size)
        stack = FusedStack(layers, MultiOutputSquaredError(), data, TrainingSettings())
        for active in map(np.array, ([0, 1, 2], [0, 2])):
            stack.train_epoch(active, schedule)
        results.append(stack.predict(active, data.rows[active]))
    np.testing.assert_array_equal(*results)


def test_shuffling_keeps_rows_with_their_targets_and_favours_no_order(rng):
    data = make_replicas(rng, 2).take(np.arange(3))
    shuffler, row_targets = Shuffler(data), dict(zip(data.rows[1], data.y[1], strict=True))
    orders = []
    for _ in range(3000):
        (rows,), (y,) = shuffler.shuffle(np.array([1]))
        assert list(y) == [np.float32(row_targets[row]) for row in rows]
        orders.append(rows)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 6 and abs(counts - 500).max() < 80
