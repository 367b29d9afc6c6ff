"""A classification tree, stored as plain arrays. Only its partition of the rows is used, not its predictions."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import xlogy

MAX_DEPTH = 64  # bounds the time that finding a row's leaf takes
MAX_FITTING_ROWS = 100_000  # These rows choose the splits. All rows are then used for the leaves' distributions.
MIN_INFORMATION_GAIN_BITS = 2  # the decrease in entropy, summed over the rows, that a split needs before pruning

# Pruning keeps a split if it raises the log-likelihood by a fixed penalty plus one for each free class probability.
SPLIT_PENALTY = 3.0  # nats
PENALTY_PER_CLASS = 0.9  # nats


@dataclass
class Tree:
    """A binary decision tree. The arrays have an entry for each internal node, and node 0 is the root.

    Node `i` sends a row to `children[i, 1]` if `row[split_features[i]] > thresholds[i]`, and otherwise to
    `children[i, 0]`. A child `c ≥ 0` is an internal node, and a child `c < 0` is the leaf `−c − 1`, which is `~c`.
    A tree without internal nodes has the single leaf 0.
    """

    split_features: np.ndarray
    thresholds: np.ndarray
    children: np.ndarray

    @property
    def leaf_count(self) -> int:
        return len(self.split_features) + 1

    def find_leaves(self, features: np.ndarray) -> np.ndarray:
        """Return the index of each row's leaf, given float32 `features` of shape `(feature_count, row_count)`."""
        row_count = features.shape[1]
        leaves = np.zeros(row_count, np.intp)
        if self.leaf_count == 1:
            return leaves

        # `take` on flattened arrays is faster than indexing with two arrays.
        flat_features = features.ravel()
        flat_children = self.children.ravel()
        feature_offsets = self.split_features * row_count

        # All rows descend one level at a time. `rows` are those that have not reached a leaf, and `nodes` their nodes.
        rows = np.arange(row_count)
        nodes = np.zeros(row_count, np.intp)
        for _ in range(MAX_DEPTH):
            goes_right = flat_features.take(feature_offsets.take(nodes) + rows) > self.thresholds.take(nodes)
            nodes = flat_children.take(2 * nodes + goes_right)
            is_leaf = nodes < 0
            if is_leaf.any():
                leaves[rows[is_leaf]] = ~nodes[is_leaf]
                rows = rows[~is_leaf]
                nodes = nodes[~is_leaf]
            if len(rows) == 0:
                break
        return leaves


def fit_tree(features: np.ndarray, classes: np.ndarray, min_leaf_size: int) -> Tree:
    """Grow a tree that predicts `classes` by the entropy criterion, and prune it.

    Args:
        features: The float32 predictors, of shape `(feature_count, row_count)`.
        classes: The integer target of each row.
        min_leaf_size: The minimum number of rows in a leaf.
    """
    from sklearn.tree import DecisionTreeClassifier

    if len(features) == 0 or classes.min() == classes.max():
        return Tree(np.zeros(0, np.int64), np.zeros(0), np.zeros((0, 2), np.int64))

    features = features[:, :MAX_FITTING_ROWS]
    classes = classes[:MAX_FITTING_ROWS]
    classifier = DecisionTreeClassifier(
        criterion="entropy",
        min_samples_leaf=min_leaf_size,
        max_depth=MAX_DEPTH,
        min_impurity_decrease=MIN_INFORMATION_GAIN_BITS / len(classes),
        random_state=0,
    )
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns that many classes suggest a regression.
        full_tree = classifier.fit(features.T, classes).tree_
    return _extract_subtree(full_tree, _select_splits(full_tree))


def _select_splits(full_tree: Any) -> np.ndarray:
    """Return, for each node of a scikit-learn tree, whether its best pruned subtree has a lower cost than a leaf.

    The cost of a subtree is the negative log-likelihood of the classes in its leaves, plus the penalties of its splits.
    """
    class_counts = np.rint(full_tree.value[:, 0] * full_tree.n_node_samples[:, None])
    costs = -xlogy(class_counts, class_counts / class_counts.sum(1, keepdims=True)).sum(1)
    penalties = SPLIT_PENALTY + PENALTY_PER_CLASS * ((class_counts > 0).sum(1) - 1)

    left = full_tree.children_left
    right = full_tree.children_right
    is_split = np.zeros(len(costs), bool)
    for node in np.flatnonzero(left >= 0)[::-1]:  # A child has a higher index than its parent, so this is bottom-up.
        split_cost = costs[left[node]] + costs[right[node]] + penalties[node]
        if split_cost < costs[node]:
            costs[node] = split_cost
            is_split[node] = True
    return is_split


def _extract_subtree(full_tree: Any, is_split: np.ndarray) -> Tree:
    """Convert the part of a scikit-learn tree that the root reaches through the nodes where `is_split` is true."""
    left = full_tree.children_left
    right = full_tree.children_right
    is_reachable = np.arange(len(is_split)) == 0
    for node in np.flatnonzero(is_split):
        is_reachable[[left[node], right[node]]] = is_reachable[node]
    is_internal = is_reachable & is_split
    is_leaf = is_reachable & ~is_split

    # Internal nodes are renumbered 0, 1, 2, … and leaves −1, −2, −3, …
    new_indices = np.where(is_internal, is_internal.cumsum() - 1, -is_leaf.cumsum())
    children = np.column_stack([new_indices[left[is_internal]], new_indices[right[is_internal]]])
    return Tree(full_tree.feature[is_internal], full_tree.threshold[is_internal], children)
