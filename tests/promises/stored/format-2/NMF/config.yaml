# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: matrix.csv
  ignore_columns: []
model:
  class_path: lightning_kan.solvers.NMF
  init_args:
    rank: 2
    method: hals
    regularization: 0.0
    l1: 0.0
    tolerance: 0.0001
    memory_slack: 0.9
trainer:
  devices: '1'
  max_steps: 4
out: run
