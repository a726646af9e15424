# A W&B sweep of KANClassifier. Put in your own table and target, and give each agent its own --out.
#   wandb sweep examples/sweep.yaml
#   wandb agent SWEEP_ID
method: bayes
metric:
  name: best_val_aupr
  goal: maximize
parameters:
  model.learning_rate:
    distribution: log_uniform_values
    min: 0.005
    max: 0.06
  model.weight_decay:
    distribution: log_uniform_values
    min: 0.05
    max: 3.0
  model.dropout:
    distribution: uniform
    min: 0.0
    max: 0.4
  model.hidden:
    values: ["[32]", "[64]", "[32,32]"]
command:
  - lightning-kan
  - fit
  - --trainer.logger=WandbLogger
  - --data.path=table.parquet
  - --data.target=label
  - --out=sweep
  - ${args}
