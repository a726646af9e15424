# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: matrix.csv
  ignore_columns: []
model:
  class_path: lightning_kan.solvers.MDS
  init_args:
    dim: 2
    precomputed: false
    tolerance: 1.0e-06
    memory_slack: 0.9
trainer:
  devices: '1'
  max_steps: 4
out: run
