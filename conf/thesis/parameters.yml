# The protocol of Vallikivi (2023), section 4.1.

datasets: [concrete, community, star, bike, meps_19, meps_20, meps_21, bio, blog_data, facebook_1, facebook_2]
methods: [cqr_romano, cqr, wm_ctr, chr, q_ctr, aq_ctr]
seeds: 30

split:
  centre_target: false

training:
  max_epochs: 2000
  patience: null
  refit: true

ablation:
  dataset: facebook_1
  epochs: 2000
