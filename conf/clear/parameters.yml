# Eight tables of CLEAR (Azizi et al. 2025), on its test rows. The peers need the `strong-peers` extra.
#   kedro run --pipeline=benchmark --env=clear

datasets:
  [energy_efficiency, concrete, insurance, airfoil, parkinsons, powerplant, naval_propulsion, ailerons]
methods: [auto, realmlp, catboost, quantile_forest]
seeds: 5
alpha: 0.05

split:
  rule: clear
  train: 0.6
  calibration: 0.2
