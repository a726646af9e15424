# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: wide.csv
  target: label
  batch_size: 512
  val_fraction: 0.15
  seed: 0
  ignore_columns: []
  text_columns: []
  max_categories: 64
model:
  class_path: lightning_kan.KANClassifier
  init_args:
    hidden:
    - 3
    recipe: tabular
    members: 1
    num_grids: 3
    optimizer: adamw
    backend: auto
    cuda_graph: false
trainer:
  devices: '1'
  max_steps: 4
out: run
