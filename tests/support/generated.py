"""Runs generated models through jobs, and checks what must hold whatever the right answer is.

    python tests/support/generated.py FIRST_SEED END_SEED [BACKEND ...]

With `--show` in place of the backends, it runs in this process and raises the first fault.
"""

import collections
import contextlib
import dataclasses
import os
import pickle
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import multigrad as mg
import numpy as np
from generated_models import CALLBACKS, OPTIMIZERS, Case, Planted, countdown
from keras import ops
from multigrad.compare import differences
from support import BACKENDS, numpy, python, reloaded, tensor

# The kinds of refusal that a generated case may meet. Any other exception is a fault.
EXPECTED = {"derivative", "draw", "forward-mode", "map", "solver", "state"}
QUIET = {"verbose": 0}


def tolerance_of(case):
    return {"float32": 2e-4, "mixed_float16": 2e-2, "mixed_bfloat16": 1e-1}[case.policy]


def flat(variables):
    return np.concatenate([np.float64(numpy(each)).ravel() for each in variables])


def require_close(found, wanted, tolerance, invariant):
    np.testing.assert_allclose(
        found, wanted, tolerance, tolerance, equal_nan=False, err_msg=invariant
    )


def train(model, x, y):
    return model.fit(x, y, epochs=2, shuffle=False, **QUIET).history["loss"]


def fit(case, model, x, y):
    return {"losses": train(model, x, y), "weights": flat(model.weights)}


def callback(case, model, x, y):
    def weights_after_fit(model):
        with tempfile.TemporaryDirectory() as folder:
            run = {"callbacks": [CALLBACKS[case.callback](folder)], "validation_data": (x, y)}
            history = model.fit(x, y, epochs=3, shuffle=False, **run, **QUIET).history
        return np.concatenate([flat(model.weights), history["loss"], history["val_loss"]])

    found = weights_after_fit(model)
    # Two optimizers act as one, unless they clip by a norm or only one has its rate set.
    if not case.split or (
        case.optimizer != "flat" and case.callback not in ("schedule", "plateau")
    ):
        stock = dataclasses.replace(case, own_step=False, split=False).model()
        require_close(
            found, weights_after_fit(stock), tolerance_of(case), "It trains as Keras does."
        )
    return {"weights and losses": found}


def saving(case, model, x, y):
    model.train_on_batch(x, y)
    with tempfile.TemporaryDirectory() as folder:
        loaded = reloaded(model, Path(folder))
    for each in (model, loaded):
        each.train_on_batch(x, y)
    require_close(
        flat(loaded.weights), flat(model.weights), 1e-6, "A reloaded model goes on alike."
    )
    return {"weights": flat(loaded.weights)}


def failure(case, model, x, y):
    model.train_on_batch(x, y)
    everything = [*model.variables, *model.optimizer.variables]
    everything += model.second.variables if case.split else []
    before = flat(everything)
    countdown[:] = [0]
    np.testing.assert_raises(Planted, train, model, x, y)
    require_close(flat(everything), before, 0, "A failed step changes nothing.")
    return fit(case, model, x, y)


def gradient(case, model, x, y):
    others = [numpy(each).copy() for each in model.non_trainable_variables]

    def loss(weights):
        output, _ = model.stateless_call(weights, others, tensor(x), training=True)
        return ops.mean(ops.square(output - tensor(y)))

    weights = [numpy(each) for each in model.trainable_variables]
    slopes = [numpy(each) for each in mg.grad(loss)(weights)]
    if case.own_step:
        by_closure = mg.grad(
            lambda: ops.mean(ops.square(model(x, training=True) - tensor(y))), wrt=model
        )()
        require_close(
            flat(by_closure), flat(slopes), tolerance_of(case), "`wrt=` follows closures."
        )
        for variable, old in zip(model.non_trainable_variables, others, strict=True):
            variable.assign(old)
    if case.has_true_gradient():
        both = mg.value_and_grad(loss)  # Outside one, a `tf.function` ignores `stateless_call`.
        value = (lambda weights: both(weights)[0]) if case.has("compiled") else loss
        random, step = np.random.default_rng(0), 4e-3
        ways = [random.uniform(-1, 1, each.shape).astype("float32") for each in weights]
        above, below = (
            float(numpy(value([w + side * way for w, way in zip(weights, ways, strict=True)])))
            for side in (step, -step)
        )
        claimed = flat(slopes) @ flat(ways)
        require_close(claimed, (above - below) / (2 * step), 1e-2, "Gradients match differences.")
    return {"gradient": flat(slopes)}


def curvature(case, model, x, y):
    others = [numpy(each).copy() for each in model.non_trainable_variables]
    weights = [numpy(each) for each in model.trainable_variables]

    def loss(t):
        moved = [tensor(w) + t * tensor(way) for w, way in zip(weights, ways, strict=True)]
        output, _ = model.stateless_call(moved, others, tensor(x), training=True)
        return ops.mean(ops.square(output - tensor(y)))

    random, step, slope = np.random.default_rng(0), 4e-3, mg.grad(loss)
    ways = [random.uniform(-1, 1, each.shape).astype("float32") for each in weights]
    found = numpy(mg.grad(slope)(tensor(0)))
    if case.has_true_gradient():
        above, below = (numpy(slope(tensor(side))) for side in (step, -step))
        require_close(found, (above - below) / (2 * step), 1e-2, "Curvature matches differences.")
    return {"curvature": found}


def rows(case, model, x, y):
    with mg.preserve_states(model):
        together = numpy(model(x))
    other = np.concatenate([x[:1], 1e3 * x[1:]])
    # A settled row iterates on with the others, which in half precision can change its rounding.
    iterates = case.policy != "float32" and any(map(case.has, ("fixed point", "anderson", "root")))
    tolerance = tolerance_of(case) if iterates else 1e-5
    require_close(
        numpy(model(other))[0], together[0], tolerance, "A row ignores the rest of its batch."
    )
    return {"outputs": together}


def fit_full_batch(case, model, x, y):
    result = mg.fit_full_batch(model, x, y, max_iterations=3, **QUIET)
    # Masks, and a state that training moves between two calls, are part of the loss that was minimized.
    is_moved = {("learned state", "twice"), ("learned state", "scanned")}.intersection(case.blocks)
    if not (case.has("dropout") or is_moved):
        real = model.evaluate(x, y, **QUIET)
        require_close(result.fun, real, tolerance_of(case), "The reported loss is the real one.")
    return {"first loss": result.history[0]}


def minimize(case, model, x, y):
    def loss(x):
        return ops.mean(ops.square(model(x, training=True) - tensor(y)))

    before = flat(model.variables)
    result = mg.minimize(loss, x, OPTIMIZERS[case.optimizer](), max_iterations=2)
    require_close(
        flat(model.variables), before, 0, "Minimizing over inputs leaves the model alone."
    )
    real = numpy(loss(tensor(result.x)))
    require_close(result.fun, real, tolerance_of(case), "The reported loss is the real one.")
    return {"first loss": result.history[0]}


TRAINING, DERIVATIVES = (fit, callback, saving, failure), (gradient, curvature, rows)
JOBS = {job.__name__: job for job in (*TRAINING, *DERIVATIVES, fit_full_batch, minimize)}


def outcome_of(case, show=False):
    """The values to compare across backends, "refused", "unsolved", or the text of a fault."""
    model = None
    try:
        try:
            with mg.portable() if case.portable else contextlib.nullcontext():
                model = case.model()
                values = JOBS[case.job](case, model, *case.data())
            return {name: np.asarray(value, "float64") for name, value in values.items()}
        except Exception as error:
            # An engine may have wrapped it in an error of its own.
            if "found no solution" in str(error):
                return "unsolved"
            if mg.Refusal(str(error)).code not in EXPECTED:
                raise
        assert model is None or np.isfinite(flat(model.variables)).all(), "A refusal loses nothing."
        return "refused"
    except Exception as error:
        if show:
            raise
        return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    finally:
        countdown.clear()


def outcomes_on(backend, seeds):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "outcomes")
        python(__file__, "--write", file, *seeds, backend=backend)
        return pickle.loads(file.read_bytes())


def run(seeds, backends=BACKENDS, at_once=1):
    """Returns the faults, and how many runs ended in each way."""
    # A process grows with each model that it compiles, so each takes only some.
    batches = [(name, seeds[i : i + 50]) for i in range(0, len(seeds), 50) for name in backends]
    outcomes = collections.defaultdict(dict)
    with ThreadPoolExecutor(at_once) as pool:
        for (backend, _), found in zip(
            batches, pool.map(lambda b: outcomes_on(*b), batches), strict=True
        ):
            for seed, outcome in found.items():
                outcomes[seed][backend] = outcome
    faults, counts = [], collections.Counter()
    for seed, by_backend in outcomes.items():
        case = Case.drawn(seed, JOBS)
        values = {name: each for name, each in by_backend.items() if isinstance(each, dict)}
        errors = {name: each for name, each in by_backend.items() if name not in values}
        counts.update(ran=len(values), refused=list(errors.values()).count("refused"))
        # If one backend finds no solution, none may.
        allowed = ("refused",) if values else ("refused", "unsolved")
        faults += [f"{case}\n  {name}: {x}" for name, x in errors.items() if x not in allowed]
        compared = differences.compare(values, tolerance_of(case), tolerance_of(case))
        faults += [f"{case}\n  {row}" for row in compared if row.problem]
    return faults, counts


def main(arguments):
    warnings.simplefilter("ignore")
    if arguments[0] == "--write":
        outcomes = {int(seed): outcome_of(Case.drawn(int(seed), JOBS)) for seed in arguments[2:]}
        return Path(arguments[1]).write_bytes(pickle.dumps(outcomes)) and 0
    seeds = range(int(arguments[0]), int(arguments[1]))
    if arguments[2:] == ["--show"]:
        return print(*(outcome_of(Case.drawn(seed, JOBS), show=True) for seed in seeds), sep="\n")
    faults, counts = run(seeds, arguments[2:] or BACKENDS, at_once=os.cpu_count())
    print(*faults, f"{len(seeds)} cases, {dict(counts)}, {len(faults)} faults", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
