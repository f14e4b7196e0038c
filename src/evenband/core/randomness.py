"""Independent random streams from one seed."""

import zlib

import numpy as np


def create_generator(seed: int, purpose: str) -> np.random.Generator:
    """Return the generator for `purpose`. Its draws do not affect those of another purpose."""
    return np.random.default_rng([int(seed), zlib.crc32(purpose.encode())])


def derive_seed(seed: int, purpose: str) -> int:
    """Return an integer seed for one purpose, for libraries that take no generator."""
    return int(create_generator(seed, purpose).integers(2**32))
