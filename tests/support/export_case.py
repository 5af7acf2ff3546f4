"""Exports a model with ops and state, and serves it in a process that has only the engine."""

import json

import multigrad as mg
import keras
import numpy as np
from keras import ops
from sample_layers import Affine, Counter
from sample_ops import declare, dense_layer, rounded
from support import script

BATCHES = [np.float32([[1, 2], [3, -1], [0.5, 0]]), np.float32([[2, 2], [-1, 1]])] * 2
_PREAMBLE = """
import json, sys, numpy as np
sys.modules["multigrad"] = sys.modules["keras"] = None  # Importing either now fails.
batches = [np.float32(batch) for batch in json.loads(sys.argv[2])]
"""
_SERVERS = {
    "tf_saved_model": """
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
serve = lambda batch: model.serve(batch).numpy()
""",
    "torch": """
import torch
model = torch.export.load(sys.argv[1]).module()
serve = lambda batch: model(torch.from_numpy(batch).to(next(model.parameters()).device))
""",
}
_REQUESTS = """
outputs = [serve(batch).tolist() for batch in batches]
try:
    refusal = serve(np.ones((5, 2), "float32")).tolist()
except Exception as error:
    refusal = str(error)
print(json.dumps([outputs, refusal]))
"""


def check_export(folder, format):
    no_backward = declare(lambda x: ops.floor(4 * x) / 4, name="no_backward")
    layers = [dense_layer(2), mg.OpLayer(rounded), Affine(w=0.5, start=1.0, streams=4), Counter()]
    layers += [mg.OpLayer(no_backward), mg.random.Dropout(0.5, seed=0)]
    model = keras.Sequential([keras.Input((2,)), *layers])
    w, b = np.float32([[1.1, -0.4], [0.7, 2.2]]), np.float32([0.1, -0.3])
    layers[0].set_weights([w, b])

    state, rows, expected = np.ones((4, 2)), 0, []
    for x in [BATCHES[0], *BATCHES]:
        state[: len(x)] = 0.5 * state[: len(x)] + np.round(x @ w + b)
        expected.append(np.floor(4 * (state[: len(x)] + rows)) / 4)
        rows += len(x)

    model(BATCHES[0])  # The export goes on from here.
    path, options = folder / "exported", {}
    if format == "torch":
        import torch

        path, options = (
            folder / "model.pt2",
            {"dynamic_shapes": [{0: torch.export.Dim("rows", max=4)}]},
        )
    model.export(str(path), format=format, verbose=False, **options)
    assert layers[3].state == {"calls": 1, "rows": 3}
    batches = json.dumps([batch.tolist() for batch in BATCHES])
    output = script(_PREAMBLE + _SERVERS[format] + _REQUESTS, path, batches).stdout
    served, refusal = json.loads(output.splitlines()[-1])
    assert ("<= 4" if format == "torch" else "streams=4") in refusal, refusal
    for found, wanted in zip(served, expected[1:], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)
