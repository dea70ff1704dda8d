"""Random tree ensembles, as the attributes of ONNX's operators."""

import numpy as np
from onnx import numpy_helper

ML = "ai.onnx.ml"
MODES = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER"
AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"


def grow(rng, values, depth, modes=MODES[:4], stop=0.15):
    """A tree as (mode, feature, thresholds, true child, false child), with None for a leaf.

    `values` lists the thresholds that each feature can have.
    """
    feature = rng.randint(len(values))
    mode = rng.choice(modes)
    thresholds = rng.choice(values[feature], rng.randint(1, 4) if mode == "MEMBER" else 1)
    children = [
        grow(rng, values, depth - 1, modes, stop) if depth > 1 and rng.rand() > stop else None
        for _ in range(2)
    ]
    return mode, feature, thresholds, *children


def listed(trees, prefix, vote):
    """For the classifier and the regressor. `vote(tree number)` gives a leaf's weights by id."""
    nodes = []
    votes = []

    def add(number, tree, first):
        own = len(nodes) - first
        nodes.append(row := [number, own, "LEAF", 0, 0.0, 0, 0])
        if tree is None:
            votes.extend((number, own, i, float(w)) for i, w in vote(number).items())
        else:
            mode, feature, (threshold,), *children = tree
            links = [add(number, child, first) for child in children]
            row[2:] = f"BRANCH_{mode}", feature, float(threshold), *links
        return own

    for number, tree in enumerate(trees):
        add(number, tree, len(nodes))
    names = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
    attributes = {f"nodes_{name}": list(column) for name, column in zip(names, zip(*nodes))}
    columns = zip(("treeids", "nodeids", "ids", "weights"), zip(*votes))
    return attributes | {f"{prefix}_{name}": list(column) for name, column in columns}


def indexed(trees, vote, dtype=np.float32):
    """For TreeEnsemble. `vote(tree number)` gives a leaf's target and weight."""
    nodes = []
    leaves = []
    members = []

    def add(number, tree):
        if tree is None:
            leaves.append(vote(number))
            return len(leaves) - 1, 1
        mode, feature, thresholds, yes, no = tree
        own = len(nodes)
        nodes.append(row := [MODES.index(mode), thresholds[0], feature])
        members.extend([*thresholds, np.nan] if mode == "MEMBER" else [])
        row += *add(number, yes), *add(number, no)
        return own, 0

    def tensor(numbers, dtype=dtype):
        return numpy_helper.from_array(np.array(numbers, dtype))

    roots = [add(number, tree)[0] for number, tree in enumerate(trees)]
    modes, splits, *columns = zip(*nodes)
    names = "featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"
    targets, weights = zip(*leaves)
    return {f"nodes_{name}": list(column) for name, column in zip(names, columns)} | {
        "tree_roots": roots,
        "nodes_modes": tensor(modes, np.uint8),
        "nodes_splits": tensor(splits),
        "membership_values": tensor(members) if members else None,
        "leaf_targetids": list(targets),
        "leaf_weights": tensor(weights),
    }
