"""Fitting of `auto`'s components, on training rows only."""
