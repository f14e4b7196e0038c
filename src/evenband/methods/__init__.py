"""Each method as a short recipe over `conformal` and `training`."""
