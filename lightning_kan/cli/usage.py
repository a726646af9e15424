"""What the program says of itself."""

DESCRIPTIONS = {
    "fit": "Train on a table or a matrix, and write the best checkpoint to a run folder.",
    "validate": "Score a checkpoint on a table's validation rows.",
    "test": "Score a checkpoint on a table's test rows, or on all rows if it has no split column.",
    "predict": "Write a checkpoint's score for every row of a table.",
    "recommend": "Write the best unseen items for users, from ALS or BPR.",
    "compare": "Fit the KAN, CatBoost and LightGBM on the same rows and CPU threads, and score them on test rows.",
    "convert": "Write a table as memory-mapped shards, which train at any size. `fit` chooses the target.",
    "export": "Write a checkpoint, with its numeric preprocessing, as a model that runs without this package.",
    "plan": "Print a solver's memory plan for each rank, with no data. --model.memory is its budget.",
}

_COMMANDS = "\n".join(f"  {name:<10} {text}" for name, text in DESCRIPTIONS.items())
OVERVIEW = f"""usage: lightning-kan COMMAND [options]

{_COMMANDS}

For example:
  lightning-kan fit --data.path table.csv --data.target label --trainer.devices 2 --out run
  lightning-kan predict --ckpt_path run/best.ckpt --data.path new.csv --out scores.csv
  lightning-kan fit --model NMF --model.rank 4 --data.path matrix.npy --out nmf

For more:
  lightning-kan COMMAND --help
  lightning-kan fit --model.help KANClassifier     a model's own options
  lightning-kan fit --model NMF --help             a solver's data options
  lightning-kan --version"""
