"""Shows Keras callbacks each iteration of `fit_full_batch` as an epoch of one batch."""

import contextlib
from collections.abc import Iterator, Sequence

import keras


class Epochs:
    """`fixed` are the variables that the loss depends on, which only the driver may change."""

    def __init__(
        self,
        model: keras.Model,
        callbacks: Sequence[keras.callbacks.Callback] | None,
        count: int,
        fixed: Sequence[keras.Variable],
    ) -> None:
        self.listeners = keras.callbacks.CallbackList(
            callbacks, model=model, epochs=count, steps=1, verbose=0
        )
        self.fixed = fixed

    def begin(self, epoch: int) -> None:
        with self._changing_nothing():
            self.listeners.on_epoch_begin(epoch)
            self.listeners.on_train_batch_begin(0)

    def end(self, epoch: int, loss: float) -> None:
        with self._changing_nothing():
            self.listeners.on_train_batch_end(0, {"loss": loss})
            self.listeners.on_epoch_end(epoch, {"loss": loss})

    @contextlib.contextmanager
    def _changing_nothing(self) -> Iterator[None]:
        before = [variable.numpy().tobytes() for variable in self.fixed]
        yield
        for variable, value in zip(self.fixed, before, strict=True):
            if variable.numpy().tobytes() != value:
                raise ValueError(
                    f"A callback changed {variable.path!r}, but fit_full_batch needs its point and its "
                    "objective left alone. Make such a change between two calls, or use `fit`."
                )
