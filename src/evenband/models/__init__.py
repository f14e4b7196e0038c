"""A model of raw rows: what the estimator, the command line and a served model all use."""
