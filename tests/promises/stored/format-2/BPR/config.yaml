# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: pairs.csv
  user: user
  item: item
  val_fraction: 0.0
  seed: 0
model:
  class_path: lightning_kan.solvers.BPR
  init_args:
    factors: 2
    regularization: 0.005
    learning_rate: 0.5
    storage: float16
    k: 10
    patience: 20
    tolerance: 0.0005
    memory_slack: 0.9
trainer:
  devices: '1'
  max_steps: 4
out: run
