from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

from evenband.benchmark.datasets.splits import build_replicas
from evenband.conformal.families import Additive
from evenband.conformal.thresholds import LeaveOneOut
from evenband.core import progress
from evenband.errors import EvenbandError
from evenband.training.losses import pinball
from evenband.training.objectives import Conformal, NarrowestCovering, SquaredError
from evenband.training.settings import TrainingSettings
from evenband.training.trainer import Trainer

Q_CTR = Conformal(Additive(), LeaveOneOut(), pinball, 0.1, 100)


def make_trainer(objective=Q_CTR, n_outputs=2, network=None, **settings):
    settings = TrainingSettings(**{"max_epochs": 30, "learning_rate": 0.02} | settings)
    return Trainer(objective, n_outputs, settings, network=network)


def flatten_weights(network):
    return nn.utils.parameters_to_vector(network.parameters()).detach()


def with_batch_norm(features, outputs):
    layers = nn.Linear(features, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1)
    return nn.Sequential(*layers, nn.Linear(8, outputs))


@pytest.fixture
def two_blas_threads():
    """Set two BLAS threads from a thread that then exits, as in a new process on two cores."""
    with ThreadPoolExecutor(1) as pool:
        limits = pool.submit(threadpool_limits, 2, "blas").result()
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limits.restore_original_limits).result()


@pytest.fixture
def data(table, splits):
    return build_replicas(table, splits)


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, with_batch_norm])
def test_changing_one_replicas_rows_changes_no_other(data, network):
    rows, y = data.rows.copy(), data.y.copy()
    rows[1], y[1] = rows[2], y[1] * 7
    before, after = (
        make_trainer(network=network, patience=2).fit(item)[0]
        for item in (data, replace(data, rows=rows, y=y))
    )
    same = [
        torch.equal(flatten_weights(a), flatten_weights(b))
        for a, b in zip(before, after, strict=True)
    ]
    assert same == [True, False, True]


def test_a_seed_trains_the_same_alone_as_in_a_stack(table, splits, data):
    (single,), _ = make_trainer().fit(build_replicas(table, splits[2:]))
    assert torch.equal(flatten_weights(single), flatten_weights(make_trainer().fit(data)[0][2]))


def test_each_replica_restores_its_best_epoch_and_stops_independently(data):
    trainer = make_trainer(patience=3, max_epochs=200)
    train, validation = data.take(np.arange(300)), data.take(np.arange(300, 440))
    networks, history = trainer.fit_epochs(train, np.full(3, 200), validation)
    assert len(set(history.epochs)) > 1
    np.testing.assert_array_equal(np.nanargmin(history.validation_loss, axis=1) + 1, history.epochs)
    np.testing.assert_array_equal(np.isfinite(history.train_loss).sum(1), history.epochs + 3)
    for checkpoint, retrained in zip(
        networks, trainer.fit_epochs(train, history.epochs)[0], strict=True
    ):
        assert torch.equal(flatten_weights(checkpoint), flatten_weights(retrained))


def test_the_refit_uses_all_training_rows_for_the_chosen_epochs(data):
    trainer = make_trainer(patience=None)
    networks, history = trainer.fit(data)
    for refitted, direct in zip(networks, trainer.fit_epochs(data, history.epochs)[0], strict=True):
        assert torch.equal(flatten_weights(refitted), flatten_weights(direct))
    np.testing.assert_array_equal(history.steps, 30 * 3 + history.epochs * 4)


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, with_batch_norm])
def test_the_history_has_the_validation_loss_where_another_criterion_selects(data, network):
    _, history = make_trainer(NarrowestCovering(0.1), network=network, patience=None).fit(data)
    assert np.isfinite(history.validation_loss).all()
    np.testing.assert_allclose(history.validation_loss[:, -1], history.train_loss[:, -1], rtol=0.5)


def test_the_last_epoch_is_kept_if_none_qualifies(data):
    class NeverCovers(SquaredError):
        def validate(self, outputs, y, batch_size):
            return torch.full((len(y),), torch.inf)

    assert list(make_trainer(NeverCovers(), 1, patience=2).fit(data)[1].epochs) == [30] * 3


@pytest.mark.parametrize(("rows", "steps"), [(130, 1), (137, 1), (138, 2)])
def test_a_last_batch_too_small_to_calibrate_is_dropped(data, rows, steps):
    _, history = make_trainer().fit_epochs(data.take(np.arange(rows)), np.ones(3, int))
    assert list(history.steps) == [steps] * 3


def test_a_small_alpha_raises_the_batch_size(data):
    _, history = make_trainer(replace(Q_CTR, alpha=0.005), max_epochs=1, refit=False).fit(data)
    assert list(history.steps) == [1] * 3 and np.isfinite(history.validation_loss).all()


def test_too_few_rows_is_an_error(data):
    with pytest.raises(EvenbandError, match=r"at least 20 training rows.*there are 15"):
        make_trainer().fit(data.take(np.arange(15)))


def test_divergence_names_the_seed(data):
    y = data.y.copy()
    y[1] *= 1e30
    with pytest.raises(EvenbandError, match="diverged on seed 1"):
        make_trainer(SquaredError(), 1).fit(replace(data, y=y))


def test_a_network_of_the_wrong_shape_is_rejected(data):
    with pytest.raises(EvenbandError, match="needs 2 outputs"):
        make_trainer(network=lambda features, outputs: nn.Linear(features, 1)).fit(data)


@pytest.mark.slow
@pytest.mark.parametrize("network", [None, with_batch_norm])
def test_concurrent_fits_equal_a_serial_fit(data, network, two_blas_threads):
    def fit(_):
        return flatten_weights(make_trainer(network=network, max_epochs=3).fit(data)[0][-1])

    with ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        concurrent = list(pool.map(fit, range(4)))
        assert threadpool_info() == before
    single = fit(0)
    assert all(torch.equal(item, single) for item in concurrent)


@pytest.mark.parametrize("network", [None, with_batch_norm])
def test_inference_mode_and_a_device_object_change_nothing(data, network):
    baseline = make_trainer(network=network, max_epochs=2)
    with torch.inference_mode():
        actual, _ = replace(baseline, device=torch.device("cpu")).fit(data)
    assert torch.equal(flatten_weights(actual[0]), flatten_weights(baseline.fit(data)[0][0]))


@pytest.mark.parametrize("device", ["mps", "meta", "gpu"])
def test_an_unavailable_device_gives_a_one_line_error(data, device):
    if device == "mps" and torch.mps.is_available():
        pytest.skip("MPS is available.")
    with pytest.raises(EvenbandError, match=rf"^Cannot use device '{device}' \(.{{,250}}=cpu.$"):
        replace(make_trainer(), device=device).fit(data)


def test_training_reports_progress_and_restores_global_state(data):
    def get_global_state():
        threads = [pool["num_threads"] for pool in threadpool_info()]
        denormal = torch.tensor(1e-30) * 1e-10
        return torch.get_rng_state().tolist(), torch.get_num_threads(), threads, denormal

    before, fractions = get_global_state(), []
    with progress.use_listener(fractions.append):
        make_trainer(network=with_batch_norm, max_epochs=3).fit(data)
    assert get_global_state() == before
    assert fractions == sorted(fractions) and fractions[-1] == pytest.approx(1)
