# The server averages the latest weights and gradients of all workers, and each blends both with its own.
#   lightning-kan fit --config strategies/ensemble.yaml --trainer.devices 4 --data.path table.csv --data.target label
trainer:
  strategy:
    class_path: lightning_kan.strategies.ParameterServerStrategy
    init_args:
      mode: ensemble
