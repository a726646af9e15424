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
data:
  path: pairs.csv
  user: user
  item: item
  val_fraction: 0.0
  seed: 0
out: run
