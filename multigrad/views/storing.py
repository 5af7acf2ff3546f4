"""What a saved view holds beside its original."""

from collections.abc import Sequence
from typing import Any

import keras
from multigrad.base import saving
from multigrad.base.keras_internals import Saveable, Untracked, all_layers, own_weights
from multigrad.views.addresses import addresses_in, by_address
from multigrad.views.changes import Change


def encoded(original: keras.Layer, changes: Sequence[Change]) -> list[dict[str, Any]]:
    addresses = addresses_in(original)

    def encode(change: Change) -> dict[str, Any]:
        target = change.target if change.kind == "activations" else addresses.get(id(change.target))
        if target is None:
            raise _lacking(original, change, "Rewrite the model as it is now.")
        function = saving.encode(change.function, f"The view's value for {change.key}")
        return {**change._asdict(), "target": target, "function": function}

    return list(map(encode, changes))


def decoded(original: keras.Layer, saved: Sequence[dict[str, Any]]) -> list[Change]:
    things = by_address(original)

    def decode(change: Change) -> Change:
        target = change.target if change.kind == "activations" else things.get(change.target)
        if target is None:
            remedy = "Its constructor or `build` must make the same layers as when it was saved."
            raise _lacking(original, change, remedy)
        function = saving.decode(change.function, f"The view's value for {change.key}")
        return change._replace(target=target, function=function)

    return [decode(Change(**each)) for each in saved]


def _lacking(original: keras.Layer, change: Change, remedy: str) -> Exception:
    return ValueError(f"The view rewrites {change.path!r}, which {original.name!r} lacks. {remedy}")


class UnmergedWeights(Saveable):
    """Saves a LoRA layer's kernel and factors apart, as changes see them. Keras saves only their sum."""

    def __init__(self, original: keras.Layer, changes: Sequence[Change]) -> None:
        self._view = Untracked((original, changes))

    def save_own_variables(self, store: Any) -> None:
        for key, weight in self._weights().items():
            store[key] = weight

    def load_own_variables(self, store: Any) -> None:
        for key, weight in self._weights().items():
            if key in store:  # LoRA may have been enabled since.
                weight.assign(store[key])

    def _weights(self) -> dict[str, keras.Variable]:
        original, changes = self._view.value
        adapted = [
            own_weights(x) for x in all_layers(original) if getattr(x, "lora_enabled", False)
        ]
        groups = {id(weight): group for group in adapted for weight in group}
        return {
            f"{index} {weight.name}": weight
            for index, change in enumerate(changes)
            for weight in groups.get(id(change.target), ())
        }
