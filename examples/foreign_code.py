"""Trains through code that was written for one engine, on whichever backend is active.

By default, a Keras model learns a pendulum's constants through a diffrax solver, which is JAX code.
With `--pretrained`, Keras's `fit` fine-tunes a Hugging Face model, which is torch code.

    pip install diffrax; pip install torch transformers
"""

import argparse

import multigrad as mg
import keras
import numpy as np
from keras import ops

TIMES = np.linspace(0, 3, 16, dtype="float32")
MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def pendulum_layer(gravity, friction):
    """Maps a starting angle and speed to the angles at `TIMES`."""
    import diffrax
    import jax

    @mg.foreign_op("jax", name="examples.swing")
    def swing(starts, constants, *, steps=30):
        def field(_, state, constants):
            angle, speed = state
            pull = constants["gravity"] * jax.numpy.sin(angle)
            return jax.numpy.stack([speed, -pull - constants["friction"] * speed])

        def solve(start):
            term, end = diffrax.ODETerm(field), float(TIMES[-1])
            options = {"saveat": diffrax.SaveAt(ts=TIMES), "max_steps": 2 * steps, "throw": False}
            return diffrax.diffeqsolve(
                term, diffrax.Tsit5(), 0, end, end / steps, start, constants, **options
            ).ys

        return jax.vmap(solve)(starts)[..., 0]

    first = {"gravity": np.float32(gravity), "friction": np.float32(friction)}
    return mg.OpLayer(swing, {"constants": first})


def learn_pendulum(epochs):
    starts = np.random.default_rng(0).uniform(-1, 1, (64, 2)).astype("float32")
    angles = ops.convert_to_numpy(pendulum_layer(gravity=4, friction=0.3)(starts))
    model = keras.Sequential([keras.Input((2,)), pendulum_layer(gravity=3, friction=1)])
    model.compile(keras.optimizers.SGD(2.0, momentum=0.6), "mse")
    model.fit(starts, angles, batch_size=32, epochs=epochs, shuffle=False, verbose=0)
    mg.testing.record("constants", model.weights)  # For `multigrad compare`.
    for weight, truth in zip(model.weights, (4, 0.3), strict=True):
        print(f"{weight.name}, truly {truth}: {float(weight.numpy()):.4f}")


def sentences():
    """Whether a size goes up or down. The test sentences have other subjects."""
    verbs = [
        ("shrank", "fell", "dropped", "got smaller"),
        ("grew", "rose", "climbed", "got bigger"),
    ]
    subjects = [
        ["The price", "Our team", "The river", "Her debt", "The crowd", "Demand"],
        ["Rent", "The herd"],
    ]
    for part in subjects:
        pairs = [
            (f"{who} {verb} last year.", up) for who in part for up in (0, 1) for verb in verbs[up]
        ]
        yield [text for text, _ in pairs], np.int32([up for _, up in pairs])


def fine_tune(epochs):
    import torch
    from transformers import AutoModel, AutoTokenizer

    class Classifier(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
            self.head = torch.nn.Linear(self.encoder.config.hidden_size, 2)

        def forward(self, tokens, is_token):
            states = self.encoder(tokens, attention_mask=is_token).last_hidden_state
            return self.head((states * is_token[..., None]).sum(1) / is_token.sum(1, keepdim=True))

    def encoded(texts):
        batch = tokenizer(texts, padding="max_length", max_length=12, return_tensors="np")
        return [batch[name].astype("int32") for name in ("input_ids", "attention_mask")]

    torch.manual_seed(0)
    tokenizer, module = AutoTokenizer.from_pretrained(MODEL), Classifier().eval()
    (x, y), (x_test, y_test) = [(encoded(texts), labels) for texts, labels in sentences()]
    inputs = [keras.Input((12,), dtype="int32") for _ in x]
    model = keras.Model(inputs, mg.TorchLayer(module, seed=0)(*inputs))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    ours = mg.grad(lambda: loss(y, model(x)), wrt=model)()
    *own_x, own_y = (torch.tensor(each).long() for each in (*x, y))
    theirs = torch.autograd.grad(
        torch.nn.functional.cross_entropy(module(*own_x), own_y), module.parameters()
    )
    gap = max(
        np.abs(ops.convert_to_numpy(a) - b.numpy()).max() for a, b in zip(ours, theirs, strict=True)
    )
    largest = max(float(each.abs().max()) for each in theirs)
    print(
        f"First gradients, largest difference from torch's own: {gap:.1e}, in values up to {largest:.1e}"
    )

    model.compile(keras.optimizers.Adam(1e-4), loss, metrics=["accuracy"])
    model.fit(x, y, batch_size=16, epochs=epochs, validation_data=(x_test, y_test), verbose=2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pretrained", action="store_true", help=f"downloads {MODEL}")
    parser.add_argument("--epochs", type=int)
    args = parser.parse_args()
    if args.pretrained:
        fine_tune(args.epochs or 4)
    else:
        learn_pendulum(args.epochs or 40)


if __name__ == "__main__":
    main()
