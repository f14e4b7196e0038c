# Three tables with free text and many labels. The peer needs the `peers` extra.
#   kedro run --pipeline=benchmark --env=text

datasets: [chocolate, ikea, salaries]
methods: [auto, skrub_mapie_cqr]

split:
  train: 0.5
  calibration: 0.17
