# Six time-ordered tables: fit on the first 60%, and predict the rest as the actuals arrive.
#   kedro run --pipeline=benchmark --env=series

datasets: [bike_hourly, victoria, bicimad, tourism, drugs, valencia]
methods: [auto, auto_no_time, aci, tracked_cqr, lagged_aci]
seeds: 3

recipes:
  auto_no_time: {base: auto, forecast: false}
