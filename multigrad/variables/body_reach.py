"""What the function of a loop, a checkpoint or a map can reach.

Such a function is searched at each call, and often names a whole model, as `lambda h: self.blocks[i](h)`
does. With a checkpoint for each block, that would take the square of the model's size. So each layer
keeps the search below it, for as long as the values that were found there stay the same.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
from multigrad.base.cache import Cache
from multigrad.base.keras_internals import Untracked, sublayers
from multigrad.base.mode import Block, changed, mode
from multigrad.variables.cells import Cell, Values
from multigrad.variables.reach import Reach, Vocabulary, user_classes

_MOST_SEARCHES = 16  # Of one layer, for functions that use different names.


def reaching(*values: Any) -> Block:
    """A block that runs these functions. `present_reach` searches from them once, if it is asked."""
    return changed(reach=functools.cache(lambda: _search([("f", value) for value in values])))


def present_reach() -> Reach:
    search = mode().reach
    return search() if search else Reach([])


def _search(roots: Sequence[tuple[str, Any]]) -> Reach:
    """A layer's code may name attributes of any object, so this goes on until no name is new."""
    names, parts = Vocabulary(), dict[int, Reach]()
    while True:
        reach = Reach(roots, names=names, stops_at_layers=True)
        for path, layer in reach.frontier:
            if id(layer) not in parts or parts[id(layer)].names != reach.names:
                parts[id(layer)] = _below(path, layer, reach.names)
        names = reach.names.including(part.names for part in parts.values())
        if names == reach.names:
            reach.include(list(parts.values()))
            return reach


def _below(path: str, layer: keras.Layer, names: Vocabulary) -> Reach:
    kept = vars(layer).setdefault("_multigrad_searches", Untracked(Cache(_MOST_SEARCHES))).value
    reach, found = kept.get((path, names), (None, None))
    if reach is None or found.differences():
        reach = Reach([(path, layer)], names=names)
        cells = [cell for cell in reach.cells if cell.use != "drawn from"]
        kept.pop((path, names), None)
        kept.keep((path, names), (reach, Values([*cells, *_outlines(reach)])))
    return reach


def _outlines(reach: Reach) -> list[Cell]:
    """Cells that change with a new attribute or global, with other sublayers, or with another method."""
    objects = [each for each in reach.instances(object) if hasattr(each, "__dict__")]
    modules = {id(each.__globals__): each.__globals__ for each in reach.functions}
    classes = {base for each in objects for base in user_classes(type(each))}
    getters: list[Callable[[], Any]]
    getters = [each.__len__ for each in (*map(vars, objects), *modules.values())]
    getters += [functools.partial(tuple, vars(each).values()) for each in classes]
    getters += [
        functools.partial(_members, each) if sublayers(each) else sublayers(each).__len__
        for each in reach.instances(keras.Layer)
    ]
    return [Cell("", "read by a library", get) for get in getters]


def _members(layer: keras.Layer) -> tuple[keras.Layer, ...]:
    return tuple(sublayers(layer))
