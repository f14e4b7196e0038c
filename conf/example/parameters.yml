# kedro run --pipeline=benchmark --env=example

datasets: [skewed]
methods: [q_ctr, q_ctr_cautious]

recipes:
  q_ctr_cautious:
    base: q_ctr
    loss: {type: uneven_costs.UnevenCosts, ratio: 4}
