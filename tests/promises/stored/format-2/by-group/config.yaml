# lightning.pytorch==2.6.6
seed_everything: 0
data:
  path: table.csv
  target:
  - label
  batch_size: 8
  val_fraction: 0.3
  seed: 0
  id_column: id
  ignore_columns:
  - kind
  - other
  - price
  text_columns: []
  max_categories: 64
  merge_spellings: true
  max_batch_size: 16384
  group_column: count
model:
  class_path: lightning_kan.KANClassifier
  init_args:
    hidden:
    - 3
    recipe: tabular
    members: 1
    num_grids: 3
    backend: auto
    cuda_graph: false
trainer:
  devices: '1'
  max_steps: 4
out: run
refit: false
