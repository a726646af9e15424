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
data:
  path: pairs.csv
  user: user
  item: item
  val_fraction: 0.2
  seed: 0
out: run
