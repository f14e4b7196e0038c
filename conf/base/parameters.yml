# Change any of these for one run:
#   kedro run --params datasets=bike+bio,methods=cqr+q_ctr,training.max_epochs=500

datasets: [synthetic, skewed, randhie]  # docs/datasets.md lists them all
methods: [auto, cqr, cqr_romano, chr, doicr, wm_ctr, q_ctr, aq_ctr]  # and docs/methods.md
seeds: 5  # how many random splits; their models train together
first_seed: 0
alpha: 0.1  # the share of rows that intervals may miss

split:
  train: 0.4
  calibration: 0.4  # the rest are test rows
  centre_target: true  # false only divides the target by its mean size, as the thesis does
  rule: random  # or clear, for the test rows of CLEAR's published runs

# For the network methods. auto has one configuration of its own.
training:
  max_epochs: 300
  patience: 40  # epochs without a better validation loss before a seed stops; null never stops
  refit: true  # train again on all training rows, for the best number of epochs
  validation_share: 0.2  # of the training rows; 0 trains for max_epochs
  batch_size: 128
  learning_rate: 0.0005
  weight_decay: 0.000001
  hidden: [64, 64]
  dropout: 0.1

device: cpu
workers: null  # processes; null uses every core
fresh: false  # true recomputes stored results
accept_meps_agreement: false  # true allows downloading MEPS; see docs/datasets.md

mlflow:
  experiment: null  # null is MLFLOW_EXPERIMENT_NAME, or else evenband; Databricks needs a path
  model_prefix: evenband-  # before a dataset's name; Unity Catalog needs CATALOG.SCHEMA.
  upload_models: false  # true also registers the models of your own tables in a remote store

# The comparison of mini-batch calibration rules, in --pipeline=figures.
ablation:
  dataset: randhie
  seeds: 10
  epochs: 100

# Your own methods, by name. See docs/adding-a-method.md and conf/example/.
recipes: {}

# The columns whose groups must each be covered, by dataset. See docs/running.md.
#   bike: [hr, workingday, temp]
coverage_by: {}

# Your own tables, by name, to list in `datasets`. See docs/your-own-table.md.
#   houses: {path: data/01_raw/houses.csv, target: price, drop: [address]}
#   sales: {path: data/01_raw/sales.csv, target: units, time: day}
#   visits: {path: data/01_raw/visits.csv, target: cost, groups: patient}
#   stock: {path: data/01_raw/stock.csv, target: units, time: week, series: item, horizon: 8}
tables: {}
