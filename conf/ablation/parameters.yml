# What each part of auto is worth, on the datasets and seeds that it was developed on:
#   kedro run --pipeline=benchmark --env=ablation

datasets: [concrete, star, bike, bio, facebook_1]
first_seed: 100
seeds: 3
methods:
  [auto, no_warp, no_atoms, no_forest, no_linear, no_kernel, no_network, no_neighbours,
   no_metric, no_error_scale, no_mixture, then_cqr, then_q_ctr]

recipes:
  no_warp: {base: auto, without: warp}
  no_atoms: {base: auto, without: atoms}
  no_forest: {base: auto, without: forest}
  no_linear: {base: auto, without: linear}
  no_kernel: {base: auto, without: kernel}
  no_network: {base: auto, without: network}
  no_neighbours: {base: auto, without: neighbours}
  no_metric: {base: auto, without: metric}
  no_error_scale: {base: auto, without: error_scale}
  no_mixture: {base: auto, without: mixture}
  then_cqr: {base: second_stages.BoundsOnTop, second: cqr}
  then_q_ctr: {base: second_stages.BoundsOnTop, second: q_ctr}
