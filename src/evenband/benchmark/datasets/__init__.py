"""Benchmark sources, synthetic data, splits and scaling."""
