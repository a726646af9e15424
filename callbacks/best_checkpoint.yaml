# Keep the three best checkpoints in the run folder. Raise min_score to keep none below it.
#   lightning-kan fit --config callbacks/best_checkpoint.yaml --data.path table.csv --data.target label
trainer:
  callbacks+:
    - class_path: lightning_kan.callbacks.BestCheckpoint
      init_args:
        top_k: 3
        min_score: 0.0
