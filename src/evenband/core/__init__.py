"""Helpers that every package may use: kernels, threads, seeds, progress and outliers."""
