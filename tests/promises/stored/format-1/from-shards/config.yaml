# lightning.pytorch==2.6.6
seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: '1'
  num_nodes: 1
  fast_dev_run: false
  max_steps: 4
  overfit_batches: 0.0
  check_val_every_n_epoch: 1
  accumulate_grad_batches: 1
  inference_mode: true
  use_distributed_sampler: true
  detect_anomaly: false
  barebones: false
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  enable_autolog_hparams: true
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
data:
  path: shards-float16
  target: label
  batch_size: 8
  val_fraction: 0.15
  seed: 0
  ignore_columns: []
  text_columns: []
  max_categories: 64
out: run
