"""Stacks of arbitrary torch networks, and weight conversion for `FusedStack`."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap

from evenband.arrays import Floats, Ints
from evenband.core.randomness import derive_seed
from evenband.training.fused import Layers
from evenband.training.networks import NetworkFactory
from evenband.training.objectives import Objective
from evenband.training.replicas import Replicas
from evenband.training.settings import TrainingSettings
from evenband.training.shuffling import Shuffler


def build_seeded_networks(
    factory: NetworkFactory, data: Replicas, n_outputs: int
) -> list[nn.Module]:
    """Build each replica's network from its seed, with torch's global generator."""
    networks = []
    for seed in data.seeds:
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        networks.append(factory(data.x.shape[1], n_outputs))
    return networks


@torch.no_grad()
def extract_layers(networks: Sequence[nn.Module]) -> Layers:
    """Return the weights of networks made by `build_mlp`."""
    return [
        np.stack([torch.vstack([module.weight.T, module.bias]).numpy() for module in layer])
        for layer in zip(*map(_list_linear_modules, networks), strict=True)
    ]


@torch.no_grad()
def load_layers(networks: Sequence[nn.Module], layers: Layers) -> None:
    """Set the weights of networks made by `build_mlp`."""
    for i, network in enumerate(networks):
        for module, layer in zip(_list_linear_modules(network), layers, strict=True):
            module.weight.copy_(torch.from_numpy(layer[i, :-1].T))
            module.bias.copy_(torch.from_numpy(layer[i, -1]))


def _list_linear_modules(network: nn.Module) -> list[nn.Linear]:
    return [module for module in network.children() if isinstance(module, nn.Linear)]


class TorchStack:
    """A `Stack` of any `nn.Module`, on any device, vectorised over replicas by `torch.func`."""

    def __init__(
        self,
        networks: Sequence[nn.Module],
        objective: Objective,
        data: Replicas,
        settings: TrainingSettings,
        device: str,
    ) -> None:
        self._networks, self._objective, self._device = list(networks), objective, device
        self._batch_size, self._shuffler = settings.batch_size, Shuffler(data)
        copies = [deepcopy(network).to(device) for network in networks]
        parameters, buffers = stack_module_state(copies)
        self._template = copies[0]
        self._state = parameters | buffers
        self._checkpoint = {name: value.detach().clone() for name, value in self._state.items()}
        self._x, self._centre, self._inverse_scale = map(self._to_tensor, data.to_training_arrays())
        self._optimiser = torch.optim.Adam(
            parameters.values(),
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        dropout_seed = derive_seed(data.seeds[0], "dropout")
        if device.startswith("cuda"):
            with torch.cuda.device(device):
                torch.cuda.manual_seed(dropout_seed)
        elif device.startswith("mps"):
            torch.mps.manual_seed(dropout_seed)

    def train_epoch(self, active: Ints, schedule: Sequence[tuple[slice, float]]) -> Floats:
        rows, y = self._shuffler.shuffle(active)
        losses = [
            self._take_step(active, rows[:, batch], y[:, batch], learning_rate)
            for batch, learning_rate in schedule
        ]
        return np.mean(losses, axis=0)

    def _take_step(self, active: Ints, rows: Ints, y: Floats, learning_rate: float) -> Floats:
        self._template.train()
        # Finished replicas still run, on zeros: buffers then update in place, and one replica's
        # dropout does not depend on when another stops.
        features = self._gather_features(active, rows)
        x = features.new_zeros((len(self._networks), *features.shape[1:]))
        x[active] = features
        outputs = self._append_constants(self._forward(self._state, x)[active], rows)
        losses = self._objective(outputs, self._to_tensor(y))
        self._optimiser.param_groups[0]["lr"] = learning_rate
        self._optimiser.zero_grad()
        losses.sum().backward()
        self._optimiser.step()
        return losses.numpy(force=True)

    @torch.no_grad()
    def validate(self, active: Ints, rows: Ints, y: Floats) -> Floats:
        outputs = self._append_constants(self.predict(active, rows), rows)
        return self._objective.validate(outputs, self._to_tensor(y), self._batch_size).cpu().numpy()

    @torch.no_grad()
    def save_checkpoint(self, replicas: Ints) -> None:
        for name, value in self._state.items():
            self._checkpoint[name][replicas] = value[replicas]

    @torch.no_grad()
    def predict(self, active: Ints, rows: Ints) -> Tensor:
        """Return the outputs (active, rows, outputs) of the current weights, without dropout."""
        self._template.eval()
        state = {name: value[active] for name, value in self._state.items()}
        return self._forward(state, self._gather_features(active, rows))

    @torch.no_grad()
    def load_networks(self) -> None:
        """Copy the checkpointed weights into the networks that the stack was built from."""
        for i, network in enumerate(self._networks):
            for name, value in (*network.named_parameters(), *network.named_buffers()):
                value.copy_(self._checkpoint[name][i])

    def _append_constants(self, outputs: Tensor, rows: Ints) -> Tensor:
        if (constants := self._objective.row_constants) is None:
            return outputs
        return torch.cat([outputs, self._to_tensor(constants[rows])], dim=-1)

    def _to_tensor(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def _gather_features(self, active: Ints, rows: Ints) -> Tensor:
        x = (self._x[rows] - self._centre[active, None]) * self._inverse_scale[active, None]
        return x.float().nan_to_num()

    def _forward(self, state: dict[str, Tensor], x: Tensor) -> Tensor:
        return vmap(partial(functional_call, self._template), randomness="different")(state, x)
