# The parameter server averages the workers' gradients, and steps the module's optimiser itself.
#   lightning-kan fit --config strategies/gradient.yaml --trainer.devices 4 --data.path table.csv --data.target label
trainer:
  strategy:
    class_path: lightning_kan.strategies.ParameterServerStrategy
    init_args:
      mode: gradient
