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
  class_path: lightning_kan.solvers.MDS
  init_args:
    dim: 2
    precomputed: false
    tolerance: 1.0e-06
    memory_slack: 0.9
data:
  path: matrix.csv
  ignore_columns: []
out: run
