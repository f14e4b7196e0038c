"""Binnings, metrics and paired comparisons."""
