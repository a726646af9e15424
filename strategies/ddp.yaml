# Lightning's synchronous data parallelism, with the same callbacks and run folder.
#   lightning-kan fit --config strategies/ddp.yaml --trainer.devices 4 --data.path table.csv --data.target label
trainer:
  strategy: ddp
