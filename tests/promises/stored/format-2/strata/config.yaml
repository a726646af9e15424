# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: table.csv
  target:
  - price
  - label
  covariates: []
  seed: 0
  ignore_columns:
  - id
  - day
  - other
  strata: kind
  impute: mean
model:
  class_path: lightning_kan.solvers.CoxLasso
  init_args:
    ties: breslow
    unpenalized: []
    path_length: 12
    tolerance: 0.0001
    memory_slack: 0.9
    standardize: false
    folds: 5
trainer:
  devices: '1'
  max_steps: 4
out: run
refit: false
