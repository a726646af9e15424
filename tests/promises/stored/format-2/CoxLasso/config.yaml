# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: survival.csv
  target:
  - time
  - event
  covariates: []
  seed: 0
  ignore_columns: []
model:
  class_path: lightning_kan.solvers.CoxLasso
  init_args:
    ties: breslow
    unpenalized: []
    path_length: 12
    tolerance: 0.0001
    memory_slack: 0.9
trainer:
  devices: '1'
  max_steps: 4
out: run
