# Score AUPR every 200 steps rather than once an epoch, for tables whose epochs are long.
#   lightning-kan fit --config callbacks/aupr.yaml --data.path table.csv --data.target label
trainer:
  callbacks+:
    - class_path: lightning_kan.callbacks.BackgroundAUPR
      init_args:
        every_n_steps: 200
