# Log a run to Weights & Biases. It needs the `wandb` extra. Set WANDB_MODE=offline to keep it on this machine.
#   lightning-kan fit --config examples/wandb.yaml --data.path table.csv --data.target label
trainer:
  logger:
    class_path: lightning.pytorch.loggers.WandbLogger
    init_args:
      project: lightning-kan
