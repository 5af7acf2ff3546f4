"""Hooks on other libraries: installed once, inert outside our blocks, and never in NumPy or Python."""

import inspect
import pickle
import pkgutil
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import multigrad as mg
import keras
import numpy as np
import pytest
from keras import ops
from multigrad.base.hooks import TABLE, Hook
from support import BACKEND, ENGINES, GUEST, close, tensor

X = np.ones((2, 1), "float32")
# A guest's rows are for its own backend.
ROWS = [
    hook
    for name, hook in TABLE.items()
    if not name.startswith(tuple(f"{other}:" for other in ENGINES if other != BACKEND))
]


def in_a_gradient(look):
    w = keras.Variable(1.0)
    mg.grad(lambda: (look(), w * w)[1], wrt=w)()


def in_an_own_step(look):
    class Looking(mg.Model):
        def train_step(self, x):
            grads = mg.grad(lambda: (look(), ops.sum(self(x)))[1], wrt=self)()
            self.optimizer.apply(grads, self.trainable_weights)
            return {}

    inputs = keras.Input((1,))
    model = Looking(inputs, keras.layers.Dense(1)(inputs))
    model.compile("sgd", run_eagerly=True)
    model.train_on_batch(X)


def in_foreign_code(look):
    mg.grad(mg.foreign_op(GUEST)(lambda x: (look(), x * x)[1]))(tensor(1))


PLACES = pytest.mark.parametrize("run", [in_a_gradient, in_an_own_step, in_foreign_code])


@PLACES
def test_numpy_and_python_keep_their_own_functions(run):
    modules = np, np.random, np.random.bit_generator, random

    def identities():
        return [{name: id(x) for name, x in vars(each).items() if callable(x)} for each in modules]

    def look():
        with ThreadPoolExecutor(1) as pool:
            assert pickle.loads(pool.submit(pickle.dumps, np.asarray).result()) is np.asarray
        seen.add(repr(identities()))

    seen = set()
    run(look)
    assert seen == {repr(identities())}


@pytest.mark.parametrize("run", [in_a_gradient, in_an_own_step])
def test_no_class_is_changed_after_the_first_use(run):
    """Python stops caching the attributes of a class that has been changed about a thousand times."""
    owners = keras.Variable, keras.Model, keras.optimizers.SGD, keras.layers.TorchModuleWrapper
    classes = {base for owner in (*owners, type(tensor(1))) for base in inspect.getmro(owner)}

    def attributes():
        return [dict(vars(each)) for each in classes]

    run(lambda: None)
    before, inside = attributes(), []
    run(lambda: inside.append(attributes()))
    assert inside == [before] and attributes() == before


@pytest.mark.parametrize("hook", ROWS, ids=lambda hook: hook.name)
def test_each_row_has_a_reason_and_places_that_exist(hook):
    of_engines = "conditions", "index shuffles", "state syncs", "updates in place", "variable keys"
    is_for_some_engines = hook.name in of_engines
    assert hook.reason.endswith(".")
    assert hook.places or is_for_some_engines or not hasattr(ops, "grad")
    for owner, name, default in hook.places:
        if isinstance(owner, str):
            if find_spec(owner.partition(".")[0]) is None:
                continue  # A converter, which the tests of exports install.
            owner = pkgutil.resolve_name(owner)
        assert hasattr(owner, name) == (default is None)
        home = owner.__name__ if inspect.ismodule(owner) else owner.__module__
        assert home.partition(".")[0] not in {"numpy", *sys.stdlib_module_names}


def test_a_tensor_s_methods_are_the_engine_s_own_outside_a_transform():
    in_a_gradient(lambda: None)
    if BACKEND == "torch":
        import torch

        assert torch.overrides.resolve_name(torch.Tensor.item) == "torch.Tensor.item"
    for owner, name, default in TABLE["escapes"].places:
        if inspect.isclass(owner) and default is None:
            assert getattr(owner, name) is vars(owner)[name].original


def test_a_hooked_function_can_still_be_pickled():
    in_an_own_step(lambda: None)
    mg.lift(lambda: None)
    for function in (ops.convert_to_numpy, keras.random.dropout, keras.Variable.assign):
        assert pickle.loads(pickle.dumps(function)) is function


@pytest.fixture
def hooked():
    class Library:
        registry = {"one": 1}  # noqa: RUF012

        def method(self, x):
            return x + 1

        @property
        def value(self):
            return 1

    places = [(Library, name) for name in ("method", "value", "registry")]
    yield (
        Library,
        Hook("test", "For a test.", *places, (Library, "absent", lambda self: 1), is_hidden=True),
    )
    del TABLE["test"]


def test_a_hook_acts_only_in_its_blocks_and_on_their_thread(hooked):
    library, hook = hooked

    def results():
        absent = getattr(library(), "absent", lambda: None)()
        return library().method(0), library().value, library.registry.get("one"), absent

    with hook.by(lambda proceed, *args: 10 * proceed(*args)):
        assert results() == (10,) * 4
        with hook.by(lambda proceed, *args: 2 + proceed(*args)):
            assert results() == (12,) * 4
        assert ThreadPoolExecutor(1).submit(results).result() == (1, 1, 1, None)
    assert results() == (1, 1, 1, None)


def test_numpy_treats_a_tensor_as_before_once_a_gradient_has_been_taken():
    in_a_gradient(lambda: None)
    assert BACKEND != "tensorflow" or not hasattr(tensor(1), "__array_function__")
    x = tensor([3, 4])
    close(np.linalg.norm(x.cpu() if BACKEND == "torch" else x), 5)


def test_each_lasting_handler_acts_once():
    class Library:
        def value(self):
            return 1

    def doubled(proceed, library):
        return 2 * proceed(library)

    hook = Hook("test", "For a test.", (Library, "value"))
    del TABLE["test"]
    for handler in (doubled, lambda proceed, library: proceed(library) + 10, doubled):
        hook.always(handler)
    assert Library().value() == 12


@pytest.mark.slow
@pytest.mark.skipif(BACKEND != "torch", reason="Only its compiler meets the hooks on tensors.")
def test_compiled_code_of_the_engine_s_own_can_still_read_a_value():
    mg.jit(mg.grad(ops.square))(1.0)  # It installs the hooks on tensors.
    scaled = sys.modules["torch"].compile(lambda x: x * x.sum().item(), backend="eager")
    close(scaled(tensor([1, 1])), [2, 2])
