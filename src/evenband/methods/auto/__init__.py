"""Components of the `auto` method. Only `fitting` imports more than NumPy and numba."""
