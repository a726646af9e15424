# ZeRO 3 splits the weights, gradients and optimiser state over the devices. It needs the `deepspeed` extra.
#   lightning-kan fit --config strategies/deepspeed.yaml --trainer.devices 4 --data.path table.csv --data.target label
trainer:
  strategy:
    class_path: lightning_kan.strategies.KANDeepSpeedStrategy
    init_args:
      stage: 3
      offload_optimizer: false
      offload_parameters: false
