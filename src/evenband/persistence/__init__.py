"""Saved models: JSON, safetensors and skops, and never pickle."""
