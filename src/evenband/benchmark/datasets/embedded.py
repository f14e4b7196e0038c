"""Datasets that need no download."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from evenband.arrays import Floats
from evenband.benchmark.datasets.table import Table, TableKind
from evenband.core.randomness import create_generator


class _SmoothInputs(ABC):
    """z is uniform on [0, 1], and the features are four smooth functions of it."""

    def sample(self, name: str, row_count: int) -> Table:
        generator = create_generator(0, name)
        z = generator.random(row_count)
        x = np.column_stack([np.sin(2 * z), z**2, np.sin(3 * z), z**3])
        return Table(name, x, self.compute_target(z, generator.standard_normal(row_count)), self)

    def extract_latent(self, x: Floats) -> Floats:
        return np.sqrt(x[:, 1])

    def quantile(self, z: Floats, level: float) -> Floats:
        return self.compute_target(z, ndtri(level))

    @abstractmethod
    def compute_target(self, z: Floats, noise: Floats) -> Floats:
        """Return y, which increases with the standard normal `noise`."""

    @abstractmethod
    def cdf(self, z: Floats, y: Floats) -> Floats:
        """Return P(Y ≤ y | z)."""


class Heteroskedastic(_SmoothInputs):
    """y is normal with mean 0 and variance (z + ½)⁸. Thesis section 4.2."""

    def compute_target(self, z: Floats, noise: Floats) -> Floats:
        return (z + 0.5) ** 4 * noise

    def cdf(self, z: Floats, y: Floats) -> Floats:
        return ndtr(y / (z + 0.5) ** 4)


class Skewed(_SmoothInputs):
    """y = (z + ½)² · exp((¼ + ¾z) ε): lognormal, and more skewed as z grows."""

    def compute_target(self, z: Floats, noise: Floats) -> Floats:
        return (z + 0.5) ** 2 * np.exp((0.25 + 0.75 * z) * noise)

    def cdf(self, z: Floats, y: Floats) -> Floats:
        return ndtr(np.log(y.clip(1e-300) / (z + 0.5) ** 2) / (0.25 + 0.75 * z))


def _load_randhie(name: str, row_count: int) -> Table:
    # statsmodels takes a second to import, and only this dataset needs it.
    from statsmodels.datasets import randhie

    data = randhie.load_pandas()
    return Table.from_frame(name, data.exog.assign(visits=data.endog))


def _load_co2(name: str, row_count: int) -> Table:
    from statsmodels.datasets import co2

    weeks = co2.load_pandas().data.dropna()
    return Table.from_frame(name, weeks.reset_index(names="time"), period="Q")


@dataclass(frozen=True)
class EmbeddedDataset:
    """A dataset that `make` creates from its name and number of rows."""

    name: str
    description: str
    row_count: int
    make: Callable[[str, int], Table]
    kind: TableKind = "random"

    def load_table(self) -> Table:
        return replace(self.make(self.name, self.row_count), description=self.description)


EMBEDDED = (
    EmbeddedDataset(
        "synthetic", "Normal noise whose spread grows 81-fold", 6000, Heteroskedastic().sample
    ),
    EmbeddedDataset("skewed", "Lognormal noise whose spread and skew grow", 6000, Skewed().sample),
    EmbeddedDataset(
        "randhie", "Doctor visits in the RAND Health Insurance Experiment", 20190, _load_randhie
    ),
    EmbeddedDataset(
        "co2", "Weekly carbon dioxide at Mauna Loa, in ppm", 2225, _load_co2, kind="walk"
    ),
)
