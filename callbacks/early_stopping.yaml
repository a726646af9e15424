# Stop after five scores in a row that fail to beat the best by 0.001.
#   lightning-kan fit --config callbacks/early_stopping.yaml --data.path table.csv --data.target label
trainer:
  callbacks+:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args:
        monitor: val/aupr
        mode: max
        min_delta: 0.001
        patience: 5
