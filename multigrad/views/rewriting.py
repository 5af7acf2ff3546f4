"""`rewrite`: matches the user's keys to a model, and makes the view."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
from multigrad.engine.tensors import is_float
from multigrad.variables.models import is_built
from multigrad.views import keys, parts
from multigrad.views.activations import name_of
from multigrad.views.changes import Change, Kind
from multigrad.views.view import View, changes_of

Rules = Mapping[Any, Any] | Sequence[tuple[Any, Any]] | None


def rewrite(
    model: keras.Layer,
    *,
    weights: Rules = None,
    outputs: Rules = None,
    activations: Rules = None,
    name: str | None = None,
) -> View:
    """Returns a view: a Keras model that runs `model` with changes, and shares its weights.

    Each argument maps keys to values, as a dict or as a list of pairs. A key is a variable or a layer,
    a layer class, a glob on a path such as "*/kernel", a predicate, or a tuple of these. In a glob, `*`
    also matches `/`. Two keys may not match one thing, and a key whose matches never run is an error at
    the first call.

    A value is a function, an op, or a layer, of which each match gets a copy. The copies follow the
    view's `training`, even inside a base that is called with `training=False`. A copy may not draw or
    keep state inside an RNN's cell.

    `model` computes what it did before, even while the view runs on another thread. A change to a layer
    inside an op is refused, and on TensorFlow and torch so is any change inside `keras.remat`.

    Args:
        model: A model or layer that is built. For a view, the new changes act on the results of its
            own.
        weights: What the layers read in place of each weight, computed once in each call, even in an
            RNN. As a key, a layer stands for its kernels: its weights of two or more axes, and its
            sublayers', but no bias. If a value is a layer with a method `start_from`, that is called
            once with the weight. Regularizers and constraints act on the stored weight. A weight that
            its layer assigns or caches, such as a moving mean, is refused.
        outputs: What follows each chosen layer.
        activations: By an activation's name, the function to call in its place. The function gets the
            options that it names, such as `axis`. One copy of a layer serves the whole model, so a
            layer with weights must be built already. A replacement reaches the gates of an RNN, but not
            the inside of an op or of Keras's attention, batch normalization and losses. "relu" also
            reaches a capped ReLU such as `relu6`, below its cap, but not one with a slope or a
            threshold.
        name: The view's name.

    Examples:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> model.set_weights([np.float32([[1.7]]), np.float32([0])])
        >>> view = mg.rewrite(model, weights={"*/kernel": mg.ops.straight_through})
        >>> float(view(ops.ones((1, 1)))[0, 0]), float(view.bake().weights[0][0, 0])
        (2.0, 2.0)
    """
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`rewrite` takes a Keras model or layer first, not {model!r:.60}.")
    original, earlier = changes_of(model)
    if (weights or outputs) and not (original.built or (original.weights and is_built(original))):
        raise ValueError(
            f"`rewrite` got {original.name!r}, which is not built, so keys can't match its parts. Build "
            "it first, with a `keras.Input` or by calling it."
        )
    name = name or f"view_{keras.backend.get_uid('multigrad_view')}"
    changes, round_ = list(earlier), earlier[-1].round + 1 if earlier else 0
    by_kind: dict[Kind, Rules] = {
        "weights": weights,
        "outputs": outputs,
        "activations": activations,
    }
    copies: collections.Counter[int] = collections.Counter()
    for kind, rules in by_kind.items():
        for key, value, target, path in _matches(original, kind, rules):
            label = f"{name}_part_{len(changes)}"
            function = parts.part_for(value, kind, target, label, copies[id(value)])
            copies[id(value)] += 1
            changes.append(Change(kind, target, function, path, key, round_))
    if len(changes) == len(earlier):
        raise ValueError(
            "`rewrite` got nothing to change. Pass `weights`, `outputs` or `activations`."
        )
    parts.start(changes, first=len(earlier))
    view = View(original, changes, name=name)
    view.build_like_original()
    return view


def _matches(model: keras.Layer, kind: Kind, rules: Rules) -> Iterator[tuple[str, Any, Any, str]]:
    """Yields `(key's label, value, target, path)` for each target that a key matches."""
    pairs = _pairs_of(kind, rules)
    if kind != "activations" and pairs:
        members = keys.weights_of(model) if kind == "weights" else keys.layers_of(model)
    taken: dict[Any, str] = {}
    for key, value in pairs:
        label = keys.label_of(key)
        if not callable(value) or isinstance(value, type):
            raise TypeError(
                f"`{kind}` has {value!r:.60} for {label}. Give a function, an op, or an instance of a layer."
            )
        if kind == "activations":
            found = [(x, x) for x in map(name_of, key if isinstance(key, tuple) else [key])]
        else:
            matches = keys.matching(key, members, kind)
            _refuse_packed(label, matches if kind == "weights" else [])
            found = [(x.thing, x.path or model.name) for x in matches]
        for target, path in found:
            identity = target if kind == "activations" else id(target)
            if identity in taken:
                raise ValueError(
                    f"In `{kind}`, both {taken[identity]} and {label} match {path!r}. Narrow one of them. "
                    "To apply both in turn, rewrite the view again."
                )
            taken[identity] = label
            yield label, value, target, path


def _refuse_packed(label: str, weights: Sequence[keys.Member]) -> None:
    for each in weights:
        if each.owners[-1].quantization_mode and not is_float(each.thing.dtype):
            raise TypeError(
                f"`weights` has {label}, which matches {each.path!r}, but Keras has quantized that to "
                "integer codes. Leave it out of the key, or rewrite and `bake` before you quantize."
            )


def _pairs_of(kind: Kind, rules: Rules) -> list[tuple[Any, Any]]:
    """The rules as pairs. A list of pairs is accepted because a Keras variable can't be a dict's key."""
    if rules is None or isinstance(rules, Mapping):
        return list((rules or {}).items())
    if isinstance(rules, (list, tuple)) and all(
        isinstance(x, tuple) and len(x) == 2 for x in rules
    ):
        return list(rules)
    raise TypeError(f"`{kind}` must be a dict, or a list of pairs (key, value), not {rules!r:.60}.")
