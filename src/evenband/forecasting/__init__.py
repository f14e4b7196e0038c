"""Intervals for rows after the training period, and their updates from actuals."""
