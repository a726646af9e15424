"""Setting the KAN beside CatBoost and LightGBM, on the same rows and the same threads."""
