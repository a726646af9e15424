# The parameter server's running mode: each arriving worker is averaged half and half with the server.
#   lightning-kan fit --config strategies/running.yaml --trainer.devices 4 --data.path table.csv --data.target label
trainer:
  strategy:
    class_path: lightning_kan.strategies.ParameterServerStrategy
    init_args:
      mode: running
