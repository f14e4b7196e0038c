# Coverage of 12 overlapping groups at once. The peers need the `peers` extra.
#   kedro run --pipeline=benchmark --env=groups

datasets: [bike]
methods: [auto, auto_no_groups, mapie_conditional, mapie_cqr]

coverage_by:
  bike: [workingday, yr, temp, hum]

recipes:
  auto_no_groups: {base: auto, cover_groups: false}
