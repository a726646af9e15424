"""Recommend products from purchases, by ALS and by BPR: `python recommenders.py [online_retail.parquet]`.

The purchases are by Chen and others, from UCI. Without them, the shop is made up.
"""

import sys

import lightning as L
import numpy as np
import pyarrow as pa

from lightning_kan.data import InteractionsDataModule
from lightning_kan.solvers import ALS, BPR

random = np.random.default_rng(0)
users = random.integers(500, size=10_000)
made_up = pa.table({"user": users, "item": users % 10 * 30 + random.integers(30, size=10_000)})
purchases = InteractionsDataModule(sys.argv[1] if sys.argv[1:] else made_up, val_fraction=0.1)

for model in (ALS(factors=32), BPR(factors=32)):
    L.Trainer(strategy="kan_ps", devices=1, logger=False, enable_checkpointing=False).fit(model, purchases)
    name, user = type(model).__name__, model.user_ids[0].as_py()
    model.pictures()["ndcg"].savefig(f"{name}.png")
    print(f"For user {user}: {model.recommend(user, k=5)['item'].to_pylist()}")
    print(f"{name}, held-out recall@10: {model.evaluate(purchases, part='val')['recall']:.4f}")
