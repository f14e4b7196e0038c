"""The exact rank, families of nested sets, mini-batch threshold rules and the calibrator."""
