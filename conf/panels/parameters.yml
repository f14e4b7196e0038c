# Seven panels: fit on each series' history, and forecast its last periods at once.
# It needs the `panels` extra, and downloads Chronos-2.
#   kedro run --pipeline=benchmark --env=panels

datasets:
  [m3_monthly, m3_quarterly, m3_yearly, m1_quarterly, tourism_monthly, m4_hourly, carparts]
methods: [auto, auto_pretrained, seasonal_naive, chronos_2]
seeds: 1

recipes:
  auto_pretrained: {base: auto, pretrained: true}
