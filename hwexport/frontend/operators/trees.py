"""The tree ensembles of `ai.onnx.ml`. Where the specification is vague, they follow onnxruntime."""

from dataclasses import dataclass, replace

import numpy as np
from onnx import numpy_helper

from hwexport.frontend.call import Call, lowers
from hwexport.frontend.forests import LEAF, MEMBER, ForestBuilder, NodeList, Votes
from hwexport.frontend.operators.activations import named_function
from hwexport.frontend.operators.classical import ML
from hwexport.frontend.operators.gathers import gather_along
from hwexport.frontend.tensor import Tensor, Unsupported, concat, floats
from hwexport.ir.graph import Array
from hwexport.ir.ops.floating import ArgMax, Softmax
from hwexport.ir.ops.forest import Forest

_COMPARISONS = "LEQ", "LT", "GTE", "GT", "EQ", "NEQ"
_MODES = {f"BRANCH_{name}".encode(): i for i, name in enumerate(_COMPARISONS)} | {b"LEAF": LEAF}
_AGGREGATES = "AVERAGE", "SUM", "MIN", "MAX"
_TRANSFORMS = "NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"
_MAJORITY = 0.5 + 2.0**-21
"""Half of the votes is no majority, even if their weights were rounded up to float32."""
_ZERO = 1e-7
"""SOFTMAX_ZERO leaves out scores of up to this size."""
_NEGLIGIBLE_LOGIT = 20


def _integers(call: Call, *names: str) -> list[Array]:
    return [np.array(call.attribute(name), np.int64, ndmin=1) for name in names]


def _tensor(call: Call, name: str) -> Array:
    return floats(numpy_helper.to_array(call.attribute(name))).ravel()


def _numbers(call: Call, name: str) -> Array:
    """A list of floats, or its twin for doubles. It is empty if neither is given."""
    if call.attribute(f"{name}_as_tensor", None) is not None:
        return _tensor(call, f"{name}_as_tensor")
    return floats(call.attribute(name, [])).ravel()


def _check_lengths(prefix: str, *lists: Array) -> None:
    if len({len(items) for items in lists}) > 1 or not len(lists[0]):
        raise Unsupported(f"its attributes `{prefix}_*` are empty or differ in length")


def _check_indices(what: str, indices: Array, length: int | Array) -> None:
    if np.any((indices < 0) | (indices >= length)):
        raise Unsupported(f"it refers to a {what} that it does not have")


def _holds_for_nan(call: Call, count: int) -> Array:
    flags = np.array(call.attribute("nodes_missing_value_tracks_true", []), bool)[:count]
    return np.pad(flags, (0, count - len(flags)))


def _listed_trees(call: Call, prefix: str) -> tuple[NodeList, Votes]:
    """The form of opsets 1 to 4, in which a node goes by the ids of its tree and of itself."""
    names = "treeids", "nodeids", "featureids", "falsenodeids", "truenodeids"
    trees, ids, features, no, yes = _integers(call, *(f"nodes_{name}" for name in names))
    modes = np.array([_MODES.get(name, -1) for name in call.attribute("nodes_modes")])
    thresholds = _numbers(call, "nodes_values")
    _check_lengths("nodes", trees, ids, features, no, yes, modes, thresholds)
    _check_indices("node mode", modes, LEAF + 1)
    places = {key: i for i, key in enumerate(zip(trees.tolist(), ids.tolist()))}
    if len(places) < len(ids):
        raise Unsupported("two nodes of one tree have the same id")

    def find(owners: Array, wanted: Array) -> Array:
        found = np.array([places.get(key, -1) for key in zip(owners.tolist(), wanted.tolist())])
        _check_indices("node", found, len(ids))
        return found

    children = np.stack([find(trees, np.where(modes == LEAF, ids, side)) for side in (no, yes)])
    roots = np.unique(trees, return_index=True)[1]
    names_of_votes = (f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids"))
    owners, voters, targets = _integers(call, *names_of_votes)
    weights = _numbers(call, f"{prefix}_weights")
    _check_lengths(prefix, owners, voters, targets, weights)
    voters = find(owners, voters)
    counted = modes[voters] == LEAF
    votes = Votes(voters[counted], targets[counted], weights[counted])
    missing = _holds_for_nan(call, len(ids))
    return NodeList(modes, features, thresholds, children, roots, missing, {}), votes


def _indexed_trees(call: Call) -> tuple[NodeList, Votes]:
    """The form of opset 5, which lists branches and leaves apart. The leaves are put last."""
    names = "featureids", "falsenodeids", "truenodeids", "falseleafs", "trueleafs"
    features, *links = _integers(call, *(f"nodes_{name}" for name in names))
    roots, targets = _integers(call, "tree_roots", "leaf_targetids")
    modes = _tensor(call, "nodes_modes").astype(np.int64)
    thresholds = _tensor(call, "nodes_splits")
    weights = _tensor(call, "leaf_weights")
    _check_lengths("nodes", features, modes, thresholds, *links)
    _check_lengths("leaf", targets, weights)
    _check_lengths("tree", roots)
    count = len(modes)
    to_leaf = np.stack(links[2:]) != 0
    _check_indices("node mode", modes, LEAF)
    _check_indices("node", roots, count)
    _check_indices("node", np.stack(links[:2]), np.where(to_leaf, len(weights), count))
    owners = np.flatnonzero(modes == MEMBER).tolist()
    given = call.attribute("membership_values", None) is not None
    values = _tensor(call, "membership_values") if given else np.zeros(0)
    sets = [part[~np.isnan(part)] for part in np.split(values, np.flatnonzero(np.isnan(values)))]
    if len(sets) < len(owners):
        raise Unsupported("its `membership_values` has fewer sets than it has nodes to test them")
    more = 0, len(weights)
    nodes = NodeList(
        np.pad(modes, more, constant_values=LEAF),
        np.pad(features, more),
        np.pad(thresholds, more),
        np.pad(np.stack(links[:2]) + count * to_leaf, ((0, 0), more)),
        roots,
        _holds_for_nan(call, count + len(weights)),
        dict(zip(owners, sets)),
    )
    return nodes, Votes(count + np.arange(len(weights)), targets, weights)


@dataclass(frozen=True)
class _Ensemble:
    """The trees of a node, applied to its input `x`."""

    x: Tensor
    builder: ForestBuilder
    votes: Votes
    targets: int

    @staticmethod
    def of(call: Call, nodes: NodeList, votes: Votes, targets: int) -> "_Ensemble":
        call.ignore("nodes_hitrates", "nodes_hitrates_as_tensor")
        x = call[0].ranked(2)
        if x.rank > 2:
            raise Unsupported(f"its input has the shape {list(x.shape)}, and must be a matrix")
        if not np.isfinite(votes.weights).all():
            raise Unsupported("a leaf is infinite or NaN; see whether the training diverged")
        _check_indices("target or class", votes.targets, targets)
        x = x.typed(np.float32) if x.is_integer else x
        return _Ensemble(x, ForestBuilder(nodes, x.dtype), votes, targets)

    def _apply(self, op: Forest) -> Tensor:
        lo, hi = op.extremes
        if np.array_equal(lo, hi):
            return self.x.like(lo).expand(op.infer(self.x.shape))
        return self.x.apply(op)

    def only(self, target: int) -> "_Ensemble":
        own = self.votes.targets == target
        nodes = self.votes.nodes[own]
        votes = Votes(nodes, np.zeros_like(nodes), self.votes.weights[own])
        return replace(self, votes=votes, targets=1)

    def sums(self) -> Tensor:
        return self._apply(self.builder.forest(self.votes, self.targets))

    def voted(self) -> Tensor | None:
        """Whether each target gets any vote, or None if all always do."""
        ones = replace(self.votes, weights=np.ones_like(self.votes.weights))
        counts = self.builder.forest(ones, self.targets)
        return None if counts.extremes[0].all() else self._apply(counts).positive()

    def aggregated(self, function: str, base: Array) -> Tensor:
        """A target that gets no vote is zero, without its base value."""
        if function in ("MIN", "MAX"):
            sign = 1 if function == "MAX" else -1
            votes = replace(self.votes, weights=sign * self.votes.weights)
            scores = self._apply(self.builder.forest(votes, self.targets, "max")) * sign
        else:
            scores = self.sums() / (self.builder.tree_count if function == "AVERAGE" else 1)
            if not base.any():
                return scores
        scores = scores + (base if base.size else 0)
        voted = self.voted()
        return scores if voted is None else voted.select(scores, scores.like(0.0))

    def lower_bound(self, base: Array) -> float:
        """A bound of the scores and of their negatives, under any aggregate function."""
        sizes = replace(self.votes, weights=-np.abs(self.votes.weights))
        least, _ = self.builder.forest(sizes, self.targets).extremes
        return float(least.min() - np.abs(base).max(initial=0))


def _probit(p: Array) -> Array:
    """Winitzki's approximation, which onnxruntime and ONNX's reference both use."""
    log = np.log(4 * p * (1 - p))
    centre = 2 / (np.pi * 0.147) + log / 2
    return np.asarray(np.sign(p - 0.5) * np.sqrt(2 * (np.sqrt(centre**2 - log / 0.147) - centre)))


def _transformed(scores: Tensor, transform: str, least: float) -> Tensor:
    """`least` is a lower bound of the scores."""
    if transform == "PROBIT":
        return scores.map("Probit", _probit)
    if transform == "NONE":
        return scores
    if transform == "LOGISTIC":
        return named_function(scores, "Sigmoid")
    if transform == "SOFTMAX":
        return scores.apply(Softmax(1))
    counts = (scores - _ZERO).positive().maximum((-scores - _ZERO).positive())
    kept = counts.select(scores, scores.like(least - _NEGLIGIBLE_LOGIT))
    return counts.select(kept.apply(Softmax(1)), scores.like(0.0))


def _base_values(call: Call, *lengths: int) -> Array:
    base = _numbers(call, "base_values")
    if len(base) not in (0, *lengths):
        raise Unsupported(f"it has {len(base)} base values, and needs {lengths[-1]} or none")
    return base


def _one_vote_each(nodes: NodeList, votes: Votes) -> Votes:
    """With a single target, onnxruntime reads one number for each leaf."""
    if len(np.unique(votes.nodes)) < len(votes.nodes):
        raise Unsupported("a leaf has several votes for its only target; add them up in the file")
    silent = np.setdiff1d(np.flatnonzero(nodes.modes == LEAF), votes.nodes)
    return Votes(
        np.concatenate([votes.nodes, silent]),
        np.concatenate([votes.targets, np.zeros_like(silent)]),
        np.concatenate([votes.weights, nodes.thresholds[silent]]),
    )


@lowers("TreeEnsemble", domains=ML)
def tree_ensemble(call: Call) -> Tensor:
    """See [trees](trees.md)."""
    nodes, votes = _indexed_trees(call)
    trees = _Ensemble.of(call, nodes, votes, call.attribute("n_targets"))
    aggregate = _AGGREGATES[call.choice("aggregate_function", 1, range(len(_AGGREGATES)))]
    transform = _TRANSFORMS[call.choice("post_transform", 0, range(len(_TRANSFORMS)))]
    base = np.zeros(0)
    return _transformed(trees.aggregated(aggregate, base), transform, trees.lower_bound(base))


@lowers("TreeEnsembleRegressor", domains=ML)
def tree_regressor(call: Call) -> Tensor:
    """See [trees](trees.md)."""
    nodes, votes = _listed_trees(call, "target")
    targets = call.attribute("n_targets")
    votes = _one_vote_each(nodes, votes) if targets == 1 else votes
    trees = _Ensemble.of(call, nodes, votes, targets)
    aggregate = call.choice("aggregate_function", "SUM", _AGGREGATES)
    transform = call.choice("post_transform", "NONE", _TRANSFORMS)
    base = _base_values(call, targets)
    if targets == 1 and transform != "PROBIT":  # onnxruntime applies no other to a single score
        transform = "NONE"
    scores = trees.aggregated(aggregate, base)
    return _transformed(scores, transform, trees.lower_bound(base)).typed(np.float32)


def _two_classes(
    trees: _Ensemble, labels: Tensor, base: Array, transform: str
) -> tuple[Tensor, Tensor]:
    """The label and the scores, in onnxruntime's cases. One score, `margin`, decides the label."""
    voting = np.unique(trees.votes.targets).tolist()
    if not voting or any(trees.only(target).voted() is not None for target in voting):
        raise Unsupported(
            "it has two classes, and an input can reach only leaves that lack a vote for one; "
            "give those leaves a vote of zero"
        )
    least = trees.lower_bound(base)
    first = base[0] if base.size else 0.0
    if len(voting) == 2:
        if len(base) == 2:
            margin = trees.only(0).sums() + base[1]
            scores = concat([-margin, margin], 1)
        else:
            scores = trees.sums() + np.array([first, 0])
            margin = scores.take(1, [1])
        winner = margin.positive().reshape(margin.shape[:1]).typed(np.int64)
        return labels if labels.dtype == object else winner, _transformed(scores, transform, least)
    if voting == [1] and len(base) == 2:
        raise Unsupported(
            "only its second class gets votes, which onnxruntime ignores when there are two base "
            "values; add the base value to the leaves of one tree"
        )
    margin = trees.only(voting[0]).sums() + (first if voting == [0] else 0)
    are_shares = trees.votes.weights.min() >= 0
    label = _label(labels, (margin - (_MAJORITY if are_shares else 0)).positive())
    if voting == [1] or len(base) == 2:
        return label, _transformed(margin * np.eye(2)[voting[0]], transform, least)
    if transform == "PROBIT":
        raise Unsupported("PROBIT leaves one of its two scores undefined; use another transform")
    score = named_function(margin, "Sigmoid") if transform == "LOGISTIC" else margin
    total = int(are_shares or transform == "LOGISTIC")
    return label, concat([total - score, score], 1)


def _label(labels: Tensor, winner: Tensor) -> Tensor:
    """Strings are passed on as they are, so that only an output that needs them is refused."""
    if labels.dtype == object:
        return labels
    return gather_along(labels, winner.reshape(winner.shape[:1]), 0)


def _many_classes(
    trees: _Ensemble, labels: Tensor, base: Array, transform: str
) -> tuple[Tensor, Tensor]:
    least = trees.lower_bound(base)
    scores = trees.sums() + (base if base.size else 0)
    voted = None if base.size or np.all(trees.votes.weights > 0) else trees.voted()
    # A class with no vote and no base value cannot win.
    ranked = scores if voted is None else voted.select(scores, scores.like(2 * least - 1))
    return _label(labels, ranked.apply(ArgMax(1))), _transformed(scores, transform, least)


@lowers("TreeEnsembleClassifier", domains=ML)
def tree_classifier(call: Call) -> list[Tensor]:
    """With labels that are strings, only the scores can be exported. See [trees](trees.md)."""
    if names := call.attribute("classlabels_strings", None):
        labels = call.tensor(names, object)
    else:
        labels = call.tensor(call.attribute("classlabels_int64s"), np.int64)
    (count,) = labels.shape
    if count < 2:
        raise Unsupported("it has fewer than two classes; train it on data that has more")
    trees = _Ensemble.of(call, *_listed_trees(call, "class"), count)
    transform = call.choice("post_transform", "NONE", _TRANSFORMS)
    if count == 2:
        label, scores = _two_classes(trees, labels, _base_values(call, 1, 2), transform)
    else:
        label, scores = _many_classes(trees, labels, _base_values(call, count), transform)
    return [label, scores.typed(np.float32)]
