# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: table.csv
  target:
  - price
  batch_size: 8
  val_fraction: 0.3
  seed: 0
  id_column: id
  ignore_columns:
  - kind
  - label
  - other
  text_columns: []
  max_categories: 64
  merge_spellings: true
  max_batch_size: 16384
model:
  class_path: lightning_kan.solvers.Falkon
  init_args:
    centers: 8
    regularization: 1.0e-06
    kernel: gaussian
    sigma:
    - 1.0
    - 2.0
    - 3.0
    - 4.0
    - 5.0
    nu: 1.5
    degree: 3
    tolerance: 0.0001
    memory_slack: 0.9
trainer:
  devices: '1'
  max_steps: 4
out: run
refit: false
