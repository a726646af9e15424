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
model:
  class_path: lightning_kan.solvers.BoostedTrees
  init_args:
    num_leaves: 3
    learning_rate: 0.1
    tolerance: 1.0e-06
    memory_slack: 0.9
  dict_kwargs:
    min_data_in_leaf: 2
trainer:
  devices: '1'
  max_steps: 4
out: run
refit: false
