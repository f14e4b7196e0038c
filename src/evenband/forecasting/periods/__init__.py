"""Turns a table into regular periods: sums of transactions, zeros, and exclusions."""
