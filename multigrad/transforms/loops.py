"""`scan` and `while_loop`: loops that compile once for any length, and have every derivative.

A loop holds its writes until it ends. `checkpoint=k` is a loop of checkpointed loops.
"""

from collections.abc import Callable
from typing import Any

from keras import ops
from multigrad.base import nests
from multigrad.base.arguments import is_count
from multigrad.base.keras_internals import in_layer_call, is_building
from multigrad.base.mode import enclosed_in
from multigrad.engine.plugin import plugin
from multigrad.engine.rule import Tensor, Tensors
from multigrad.engine.tensors import dtype_of, is_tensor, with_shape
from multigrad.transforms.arguments import require_function, uncompiled
from multigrad.transforms.bodies import run_body
from multigrad.transforms.carries import FixedForm
from multigrad.transforms.checkpoints import checkpointed
from multigrad.transforms.signatures import each_as_tensor
from multigrad.variables.body_reach import present_reach
from multigrad.variables.carrier import Carrier
from multigrad.variables.scope import current_value
from multigrad.variables.step import wrap_new_steps

Step = Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]]
_REMEDY = "or use a Python loop."
_KEEP_FORM = "Start `init` in the form that each step returns, or cast or reshape the new value."
_MOST_STEPS = 2**31 - 1


@uncompiled
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    checkpoint: int | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each slice of `xs`. Returns the last carry, and the stacked `y`.

    `f` may call layers, draw and assign, and variables change as in a Python loop. After an error, no
    variable has changed. There must be at least one step.

    Args:
        f: The step. It must keep the carry's structure, shapes, dtypes and Keras masks. Its `y` is a
            nest, which may be `None`.
        init: The first carry: a nest of tensors, arrays and numbers. A Python float becomes `floatx`,
            and an integer int32.
        xs: A nest of tensors or arrays, which are sliced along their first axis.
        length: The number of steps, if there are no `xs`.
        checkpoint: With an integer k, only every k-th carry is kept for the gradient, and the steps
            between are computed again. The square root of the length needs the least memory.

    Examples:
        >>> total, totals = mg.scan(lambda total, x: (total + x, total + x), 0.0, np.float32([1, 2, 3]))
        >>> float(total), ops.convert_to_numpy(totals).tolist()
        (6.0, [1.0, 3.0, 6.0])
    """
    require_function(f)
    _require_count("scan", "checkpoint", checkpoint, or_none=True)
    label = "The function of `multigrad.scan`"
    carry = FixedForm(init, "init", f"{label} changes", _KEEP_FORM)
    stacks, structure = _stacks_of(xs, length)
    is_tracing = plugin().is_tracing
    outputs: FixedForm | None = None

    def step(old: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal outputs
        pair = f(carry.nest_of(old), nests.unflatten(structure, slices))
        if not (isinstance(pair, (tuple, list)) and len(pair) == 2):
            raise TypeError(
                f"{label} returned {nests.outline_of(pair):.200}. Return the pair (carry, y), where `y` "
                "may be None."
            )
        if outputs is None or is_tracing():
            outputs = FixedForm(pair[1], "y", f"{label} changes", "Return one form in every step.")
            return carry.tensors_of(pair[0]), outputs.first
        return carry.tensors_of(pair[0]), outputs.tensors_of(pair[1])

    def run() -> tuple[Any, Any]:
        last, ys = scanned(label, _on_immutables(step, stacks[0]), carry.first, stacks, checkpoint)
        assert outputs is not None
        return carry.nest_of(last), outputs.nest_of(ys)

    with enclosed_in("loop"):
        return run_body(label, _REMEDY, [f], run)


def _on_immutables(step: Step, example: Tensor) -> Step:
    """Wraps a step so that `x += 1` in it makes a new tensor, on engines where that would edit `x`."""
    immutable = plugin().immutable
    if immutable(example) is example:
        return step
    return lambda old, slices: step(list(map(immutable, old)), list(map(immutable, slices)))


def scanned(
    label: str, step: Step, carry: list[Tensor], xs: Tensors, every: int | None = None
) -> tuple[list[Tensor], list[Tensor]]:
    """`scan` on flat lists. With `every`, each run of that many steps is one checkpoint."""
    if is_building():  # One step gives the shapes.
        carry, ys = step(carry, [x[0] for x in xs])
        length = ops.shape(xs[0])[0]
        return carry, [ops.broadcast_to(y[None], (length, *ops.shape(y))) for y in ys]
    if every is None or plugin().frozen_file():  # An exported file has no gradient.
        return _loop(Carrier(label), step, carry, xs)
    return _in_chunks(Carrier(label), step, carry, xs, every)


def _loop(
    carrier: Carrier, step: Step, carry: list[Tensor], xs: Tensors
) -> tuple[list[Tensor], list[Tensor]]:
    count, is_tracing = len(carry), plugin().is_tracing

    def body(old: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        if len(old) == count and not is_tracing():  # An eager step needs no carrier.
            return step(old, slices)
        (new, ys), values, losses = carrier.call(old[count:], step, old[:count], slices)
        return new + values, losses + ys

    last, stacks = carrier.until_found(lambda values: plugin().scan(body, carry + values, xs))
    losses, ys = nests.cut(stacks, len(carrier.loss_sources))
    # Outside a layer's `call`, each call of a layer forgets the losses of the one before.
    carrier.pass_on(
        last[count:], [ops.sum(x, axis=0) if in_layer_call() else x[-1] for x in losses]
    )
    return last[:count], ys


def _in_chunks(
    outer: Carrier, step: Step, carry: list[Tensor], xs: Tensors, size: int
) -> tuple[list[Tensor], list[Tensor]]:
    """A loop over checkpointed loops of `size` steps, and then one over the rest."""
    count, length = len(carry), ops.shape(xs[0])[0]

    def flat(tensors: Tensors) -> list[Tensor]:
        carry, xs = nests.cut(tensors, count)
        last, ys = _loop(Carrier(outer.label, outer), step, carry, xs)
        return last + ys

    def chunk(carry: list[Tensor], xs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        last, ys = nests.cut(checkpointed(Carrier(outer.label, outer), flat, [*carry, *xs]), count)
        return last, ys

    def rest(carry: list[Tensor], xs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        return outer.until_found(lambda _: chunk(carry, xs))

    if is_tensor(length):  # No chunk may be empty.
        chunks = (length - 1) // size
    elif length <= size:
        return rest(carry, xs)
    else:
        chunks = length // size
    whole = chunks * size
    folded = [ops.reshape(x[:whole], (chunks, size, *ops.shape(x)[1:])) for x in xs]
    carry, stacks = _loop(outer, chunk, carry, folded)
    if not is_tensor(length) and whole == length:
        return carry, [ops.reshape(y, (whole, *ops.shape(y)[2:])) for y in stacks]
    carry, tails = rest(carry, [x[whole:] for x in xs])
    pairs = zip(stacks, tails, strict=True)
    return carry, [
        ops.concatenate([ops.reshape(y, (whole, *ops.shape(tail)[1:])), tail]) for y, tail in pairs
    ]


def _stacks_of(xs: Any, length: Any) -> tuple[list[Tensor], nests.Structure]:
    """The leaves of `xs`, or else a stand-in of that length, and the structure of `xs`."""
    _require_count("scan", "length", length, or_none=True)
    leaves, structure = nests.flatten(xs)
    paths = nests.paths(structure, "xs")
    stacks = each_as_tensor(leaves, paths.__getitem__)
    if not stacks and length is None:
        raise ValueError("`scan` needs `xs` to run along, or else a `length`.")
    for x, path in zip(stacks, paths, strict=True):
        if not len(x.shape) or x.shape[0] == 0:
            raise ValueError(
                f"`scan` needs at least one slice along the first axis, but {path} has the shape "
                f"{tuple(x.shape)}. Use an array for a list of numbers, and close over what is shared."
            )
    if not stacks:
        return [ops.zeros((int(length),), "bool")], structure
    steps = ops.shape(stacks[0])[0] if length is None else int(length)
    source = f"{paths[0]} has {stacks[0].shape[0]}" if length is None else f"`length` is {length}"
    for index, (x, path) in enumerate(zip(stacks, paths, strict=True)):
        if index or length is not None:
            message = f"`scan` needs one number of steps, but {source} and {path} has {x.shape[0]}."
            stacks[index] = with_shape(x, (steps, *ops.shape(x)[1:]), message)
    return stacks, structure


@uncompiled
def while_loop(
    cond: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, *, max_steps: int
) -> Any:
    """Runs `carry = body(carry)` while `cond(carry)`, at most `max_steps` times. Returns the last carry.

    Steps that don't run don't reach the gradient. Both functions may call layers, draw and assign. On
    JAX and in compiled TensorFlow, they may not call `add_loss`.

    Args:
        cond: A function of the carry that returns one boolean.
        body: The step. It must keep the carry's structure, shapes, dtypes and Keras masks.
        init: The first carry, as for `scan`.
        max_steps: The limit. Reaching it is no error, so count in the carry if you need to know. Under
            a gradient, JAX takes time and memory for this many steps, and XLA on TensorFlow reserves
            the memory.

    Examples:
        >>> grow = lambda x: mg.while_loop(lambda y: y < 10, lambda y: 2 * y, x, max_steps=50)
        >>> float(grow(1.5)), float(mg.grad(grow)(1.5))
        (12.0, 8.0)
    """
    require_function(cond)
    require_function(body)
    _require_count("while_loop", "max_steps", max_steps, least=0)
    if not plugin().compiles_calls_to("python"):
        wrap_new_steps()  # The plugin may have to run a step with this loop uncompiled.
    label = "A function of `multigrad.while_loop`"
    carry = FixedForm(init, "init", "The `body` of `multigrad.while_loop` changes", _KEEP_FORM)
    carrier, count, has_stepped = Carrier(label), 1 + len(carry.first), False

    def argument_of(tensors: Tensors) -> Any:
        return carry.nest_of(list(map(plugin().immutable, tensors)))

    def with_flag(tensors: list[Tensor]) -> list[Tensor]:
        return [_checked_flag(cond(argument_of(tensors))), *tensors]

    def step(old: list[Tensor]) -> list[Tensor]:
        nonlocal has_stepped
        has_stepped = True
        return with_flag(carry.tensors_of(body(argument_of(old))))

    def pure(old: list[Tensor]) -> list[Tensor]:
        new, values, _ = carrier.call_if_traced(old[count:], step, old[1:count])
        carrier.refuse_losses()
        return new + values

    def run() -> Any:
        first = with_flag(carry.first)
        if is_building():  # One step shows any mistake.
            return carry.nest_of(step(first[1:])[1:])
        last = carrier.until_found(
            lambda values: plugin().while_loop(pure, first + values, int(max_steps))
        )
        carrier.pass_on(last[count:])
        # Count the body's variables as read, or `wrt=` would refuse their gradient of zero.
        if not has_stepped:
            for variable in present_reach().variables():
                current_value(variable)
        return carry.nest_of(last[1:count])

    with enclosed_in("loop"):
        return run_body(label, _REMEDY, [cond, body], run)


def _checked_flag(flag: Any) -> Tensor:
    if isinstance(flag, plugin().tensor_type) and not len(flag.shape) and dtype_of(flag) == "bool":
        return flag
    is_numeric = isinstance(flag, (bool, int, float)) or hasattr(flag, "dtype")
    if is_numeric:
        (flag,) = each_as_tensor([flag], str)
        if not len(flag.shape) and dtype_of(flag) == "bool":
            return flag
    found = (
        f"{dtype_of(flag)} of shape {tuple(flag.shape)}" if is_numeric else nests.outline_of(flag)
    )
    raise ValueError(
        f"The `cond` of `multigrad.while_loop` must return one boolean, not {found:.80}. Compare, and "
        "reduce by `keras.ops.any` or `keras.ops.all`. For a loop of each row's own, use `multigrad.vmap`."
    )


def _require_count(loop: str, name: str, value: Any, least: int = 1, or_none: bool = False) -> None:
    if not (or_none and value is None) and not (is_count(value, least) and value <= _MOST_STEPS):
        raise ValueError(
            f"`{loop}` needs a Python integer from {least} to 2**31 - 1 as `{name}`, not "
            f"{nests.outline_of(value):.60}."
        )
