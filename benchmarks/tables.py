"""Score synthetic tables: `python benchmarks/tables.py a.csv b.csv`.

`arf` and `tvae` need `pip install arfpy ctgan "pandas<3"`, so run them in a separate environment. Each method's
samples and timing are cached under `--out`.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.neighbors import NearestNeighbors
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

# A sampler returns the requested number of rows, and a method fits a sampler to a table.
type Sampler = Callable[[int], pd.DataFrame]
type Method = Callable[[pd.DataFrame], Sampler]

# A sample is a copy if its nearest training row is closer than the second nearest by this factor.
COPY_RATIO = 0.3
MAX_COPY_TEST_ROWS = 2000
# For copies, numbers are compared by their ranks in (0, 1], and a missing value is placed outside that range.
MISSING_RANK = -0.5
# The table space without conditional trees, which only transforms each column by its ranks.
RANK_SPACE = {"name": "table", "parents": 0}


def fit_ifsgen(table: pd.DataFrame, use_ifs: bool = True, **settings: Any) -> Sampler:
    """Fit ifsgen. Without `use_ifs`, the latent space decodes Gaussian noise instead of the IFS's samples."""
    import ifsgen  # the environment of arf and tvae does not have it

    model = ifsgen.fit(table, **settings)
    if use_ifs:
        return partial(model.sample, seed=0)
    return lambda count: model.decode(np.random.default_rng(0).normal(size=(count, model.data.space.dim)))


def fit_sequential_trees(train: pd.DataFrame) -> Sampler:
    """Fit sequential trees (Reiter 2005), as in R's synthpop.

    Each column has a tree on the earlier columns. A sampled cell is that of a random training row in the same leaf.
    """
    encoded_columns = {name: pd.get_dummies(train[[name]]).to_numpy(float) for name in train}
    trees = {}
    rows_by_leaf = {}
    features = np.zeros((len(train), 1))
    for name, column in train.items():
        tree_class = DecisionTreeRegressor if column.dtype.kind in "if" else DecisionTreeClassifier
        trees[name] = tree_class(min_samples_leaf=5, random_state=0).fit(features, column)
        rows_by_leaf[name] = column.groupby(trees[name].apply(features)).indices
        features = np.c_[features, encoded_columns[name]]

    def sample(count: int) -> pd.DataFrame:
        rng = np.random.default_rng(0)
        sampled_features = np.zeros((count, 1))
        sampled_columns = {}
        for name, tree in trees.items():
            rows = [rng.choice(rows_by_leaf[name][leaf]) for leaf in tree.apply(sampled_features)]
            sampled_columns[name] = train[name].to_numpy()[rows]
            sampled_features = np.c_[sampled_features, encoded_columns[name][rows]]
        return pd.DataFrame(sampled_columns)

    return sample


def fit_arf(train: pd.DataFrame) -> Sampler:
    """Fit adversarial random forests (Watson et al. 2023)."""
    from arfpy.arf import arf

    vars(np).setdefault("in1d", np.isin)  # arfpy calls np.in1d, which NumPy 2.4 lacks
    model = arf(convert_to_categories(train), verbose=False, n_jobs=-1)
    model.forde()
    return model.forge


def fit_tvae(train: pd.DataFrame) -> Sampler:
    """Fit the variational autoencoder of Xu et al. (2019)."""
    from ctgan import TVAE

    model = TVAE()
    model.fit(train, get_categorical_names(train))
    return model.sample


def fit_with_postprocessing(method: Method, train: pd.DataFrame) -> Sampler:
    """Fit a peer that handles neither missing values nor the range and rounding of a column.

    Missing values are imputed for fitting and reinserted at random. Sampled numbers are clipped and rounded.
    """
    numeric_columns = train.select_dtypes("number")
    sample_raw = method(train.fillna(numeric_columns.mean()).fillna(""))

    def sample(count: int) -> pd.DataFrame:
        samples = sample_raw(count)
        rng = np.random.default_rng(0)
        for name, column in numeric_columns.items():
            decimals = next((digits for digits in range(10) if column.round(digits).equals(column)), 15)
            values = samples[name].astype(float).clip(column.min(), column.max()).round(decimals)
            samples[name] = values.where(rng.random(count) >= column.isna().mean())
        return samples

    return sample


METHODS: dict[str, Method] = {
    "ifsgen": fit_ifsgen,
    "space-alone": partial(fit_ifsgen, use_ifs=False, train={"steps": 0}),
    "ifs-alone": partial(fit_ifsgen, space=RANK_SPACE),
    "neither": partial(fit_ifsgen, use_ifs=False, space=RANK_SPACE, train={"steps": 0}),
    "trees": partial(fit_with_postprocessing, fit_sequential_trees),
    "arf": partial(fit_with_postprocessing, fit_arf),
    "tvae": partial(fit_with_postprocessing, fit_tvae),
}


def get_categorical_names(table: pd.DataFrame) -> list[str]:
    return list(table.select_dtypes(exclude="number"))


def convert_to_categories(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its non-numeric columns as pandas categories."""
    return table.astype(dict.fromkeys(get_categorical_names(table), "category"))


def compute_discriminator_auc(test: pd.DataFrame, samples: pd.DataFrame) -> float:
    """Compute the cross-validated AUC of a classifier of samples against test rows. The ideal value is 0.5."""
    rows = pd.concat([test, samples], keys=[0, 1]).astype(dict.fromkeys(get_categorical_names(test), "category"))
    is_sample = rows.index.get_level_values(0)
    classifier = HistGradientBoostingClassifier(categorical_features="from_dtype", random_state=0)
    folds = StratifiedKFold(3, shuffle=True, random_state=0)
    scores = cross_val_predict(classifier, rows, is_sample, cv=folds, method="decision_function")
    return roc_auc_score(is_sample, scores)


def compute_invalid_fraction(real_rows: pd.DataFrame, samples: pd.DataFrame) -> float:
    """Compute the fraction of samples with a category, a fraction, a sign or a missing value that no real row has."""
    categorical_names = get_categorical_names(real_rows)
    is_valid = np.ones(len(samples), bool)
    for name, real_column in real_rows.items():
        column = samples[name]
        if name in categorical_names:
            is_possible = column.isin(real_column)
        else:
            allows_fractions = (real_column % 1).any()
            allows_negatives = (real_column < 0).any()
            is_possible = ((column % 1 == 0) | allows_fractions) & ((column >= 0) | allows_negatives)
        is_valid &= np.where(column.isna(), real_column.hasnans, is_possible)
    return 1 - is_valid.mean()


def compute_copy_fraction(train: pd.DataFrame, samples: pd.DataFrame) -> float:
    """Compute the fraction of samples that are under `COPY_RATIO` times as far from one training row as the next."""
    rows = pd.concat([train.drop_duplicates(), samples.head(MAX_COPY_TEST_ROWS)], keys=["train", "samples"])
    ranks = rows.select_dtypes("number").rank(pct=True).fillna(MISSING_RANK)
    features = pd.get_dummies(rows.assign(**ranks), dtype=float)
    distances, _ = NearestNeighbors(n_neighbors=2).fit(features.loc["train"]).kneighbors(features.loc["samples"])
    return float(np.mean(distances[:, 0] < COPY_RATIO * distances[:, 1]))


def evaluate_method(method: str, train: pd.DataFrame, test: pd.DataFrame, cache_directory: Path) -> dict[str, float]:
    """Fit and sample `method` unless its samples are cached, and return its scores and its CPU seconds."""
    samples_path = cache_directory / f"{method}.csv"
    timing_path = cache_directory / f"{method}.json"
    if not timing_path.exists():
        start_time = time.process_time()
        sample = METHODS[method](train)
        cpu_seconds = time.process_time() - start_time
        cache_directory.mkdir(parents=True, exist_ok=True)
        sample(len(test)).to_csv(samples_path, index=False)
        timing_path.write_text(json.dumps({"cpu_seconds": cpu_seconds}))

    samples = pd.read_csv(samples_path)[list(test)][: len(test)]
    return {
        "auc": compute_discriminator_auc(test, samples),
        "copies": compute_copy_fraction(train, samples),
        "invalid": compute_invalid_fraction(pd.concat([train, test]), samples),
        **json.loads(timing_path.read_text()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, help="CSV files of numbers and categories")
    parser.add_argument("--methods", nargs="+", default=["ifsgen", "trees"], choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="each seed gives one train/test split")
    parser.add_argument("--out", type=Path, default=Path("runs/tables"))
    options = parser.parse_args()

    results = []
    for path in options.tables:
        for seed in options.seeds:
            shuffled = pd.read_csv(path).sample(frac=1, random_state=seed)
            train = shuffled[0::2].reset_index(drop=True)
            test = shuffled[1::2].reset_index(drop=True)
            for method in options.methods:
                scores = evaluate_method(method, train, test, options.out / f"{path.stem}-{seed}")
                results.append({"table": path.stem, "method": method} | scores)
            results.append({"table": path.stem, "method": "test rows", "copies": compute_copy_fraction(train, test)})
    print(pd.DataFrame(results).groupby(["table", "method"], sort=False).mean().round(3).to_string())


if __name__ == "__main__":
    main()
