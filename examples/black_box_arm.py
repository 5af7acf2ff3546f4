"""Learns inverse kinematics through a simulator that is reached by gRPC and has no gradient.

A network maps a target (3) to joint angles (2). The loss is the squared distance from the target to
where the simulator says that the arm ends up.
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from arm_simulator import REACH, Simulator
from keras import ops
from matplotlib.figure import Figure

simulator = Simulator()


# First form: the simulator is the black box, inside an ordinary Keras loss.
@mg.host_op("(2)->(3)", gradient=mg.FiniteDifference(), workers=4, retries=2)
def arm(angles):
    return simulator.position(angles)


def distance_to_target(target, angles):
    return ops.sum(ops.square(arm(angles) - target), axis=-1)


# Second form: the whole loss is the black box. No calls are spent on the target's gradient.
@mg.host_op("(3),(2)->()", gradient=mg.FiniteDifference(), workers=4, retries=2)
def black_box_loss(target, angles):
    return np.sum((simulator.position(angles) - target) ** 2)


def reachable_targets(count, seed):
    angles = np.random.default_rng(seed).uniform(-1, 1, (count, 2))
    return np.array([simulator.position(row) for row in angles], "float32")


def train(loss, targets, epochs):
    start = mg.random.Initializer("glorot_uniform", seed=keras.random.SeedGenerator(0))
    model = keras.Sequential(
        [
            keras.Input((3,)),
            keras.layers.Dense(64, "relu", kernel_initializer=start),
            keras.layers.Dense(2, kernel_initializer=start),
        ]
    )
    batch_size = 4
    schedule = keras.optimizers.schedules.CosineDecay(0.02, epochs * len(targets) // batch_size)
    # TensorFlow can't call Python under XLA, and Keras does not ask a loss whether it needs to.
    model.compile(
        keras.optimizers.Adam(schedule, beta_2=0.9), loss, jit_compile=arm.supports_jit and "auto"
    )
    model.fit(targets, targets, batch_size, epochs, verbose=2, shuffle=False)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--targets", type=int, default=256, help="how many to train on")
    parser.add_argument("--plot", default="black_box_arm.png")
    args = parser.parse_args()

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    losses, errors = figure.subplots(1, 2)
    forms = {"Simulator inside a loss": distance_to_target, "Black-box loss": black_box_loss}
    with simulator:
        targets, test_targets = (
            reachable_targets(args.targets, seed=0),
            reachable_targets(200, seed=1),
        )
        # The two forms give the same run, so one is drawn wide and the other dashed on top of it.
        styles = {"linewidth": 5, "color": "lightskyblue"}, {"linestyle": "--", "color": "black"}
        for (form, loss), style in zip(forms.items(), styles, strict=True):
            model = train(loss, targets, args.epochs)
            reached = ops.convert_to_numpy(arm(model.predict(test_targets, verbose=0)))
            error = 100 * np.linalg.norm(reached - test_targets, axis=1) / REACH
            mg.testing.record(form, reached)
            print(f"{form}, mean error: {error.mean():.2f}% of the arm's reach")
            losses.semilogy(model.history.history["loss"], label=form, **style)
            errors.hist(error, bins=30, histtype="step", **style)
    losses.set(xlabel="Epoch", ylabel="Squared distance")
    errors.set(xlabel="Error on new targets (% of reach)", ylabel="Targets")
    losses.legend()
    figure.savefig(args.plot)
    print(f"Saved {args.plot}")


if __name__ == "__main__":
    main()
