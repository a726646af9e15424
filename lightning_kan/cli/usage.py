"""The program's version and short help. This imports nothing, so that `_lightning_kan_entry.py` can run it alone."""

DESCRIPTIONS = {
    "fit": "Train on a table or a matrix, and write the best checkpoint to a run folder.",
    "validate": "Score a checkpoint on a table's validation rows.",
    "test": "Score a checkpoint on a table's test rows, or on all rows if it has no split column.",
    "predict": "Write a checkpoint's score for every row of a table.",
    "recommend": "Write the best unseen items for users, from ALS or BPR.",
    "compare": "Fit the KAN, CatBoost and LightGBM on the same rows and CPU threads, and score them on test rows.",
    "convert": "Write a table as memory-mapped shards, which train at any size. `fit` chooses the target.",
    "export": "Write a checkpoint, with its numeric preprocessing, as a model that runs without this package.",
    "join": "Add this machine's workers to a fit that is running, until it ends.",
    "plan": "Print a solver's memory plan for each rank, with no data. --model.memory is its budget.",
}

_COMMANDS = "\n".join(f"  {name:<10} {text}" for name, text in DESCRIPTIONS.items())
_OVERVIEW = f"""usage: lightning-kan COMMAND [options]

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

_FIT = f"""usage: lightning-kan fit --data.path TABLE --data.target COLUMN [options]

{DESCRIPTIONS["fit"]}

  --data.path TABLE            A file (CSV, Parquet, xlsx and more), a folder or a glob, by path or URL.
  --data.target COLUMN         The column of labels, or several in brackets: [a,b].
  --data.task TASK             classification (the default), or regression to predict numbers.
  --data.split_column COLUMN   A column that holds train, val or test. Without one, 15% of the rows validate.
  --data.test_path TABLE       Test rows, on which the best checkpoint is scored at the end.
  --data.id_column COLUMN      A column that is no feature, and that predict writes beside the scores.
  --data.ignore_columns [A,B]  Other columns that are no features.
  --out FOLDER                 The run folder, or its URL (default: run).
  --trainer.devices N          The number of workers: GPUs, or processes on the CPU.
  --trainer.max_epochs N       The length of the fit. By default it follows the data.
  --ckpt_path FILE             The checkpoint to resume from, such as run/last.ckpt.
  --config FILE                A YAML file of options, such as run/config.yaml.

For more:
  lightning-kan fit --help_all                     every option of the data, the Trainer and the run
  lightning-kan fit --model.help KANClassifier     a model's own options
  lightning-kan fit --model NMF --help             a solver's data options"""


def short_answer(arguments: list[str], version: str) -> str | None:
    """Return all that these arguments ask the program to print, or None if they need a parser."""
    match arguments:
        case [] | ["-h" | "--help"]:
            return _OVERVIEW
        case ["fit", "-h" | "--help"]:
            return _FIT
        case ["--version"]:
            return f"lightning-kan {version}"
    return None
