# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: pairs.csv
  user: user
  item: item
  val_fraction: 0.0
  seed: 0
  merge_spellings: true
  dislikes: false
model:
  class_path: lightning_kan.solvers.ALS
  init_args:
    factors: 2
    regularization: 0.1
    confidence: 1.0
    method: cg
    cg_steps: 3
    storage: float32
    k: 10
    patience: 5
    tolerance: 0.001
    memory_slack: 0.9
trainer:
  devices: '1'
  max_steps: 4
out: run
refit: false
