"""Names for the types in signatures."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]

Record = dict[str, Any]
"""A part of a saved model: None, numbers, text, arrays and tables, in lists and dictionaries."""
