import numpy as np
from support import BACKENDS, script

RUN = """
    import sys, multigrad as mg, keras, numpy as np
    keras.config.set_x64_mode("explicit_x64")
    keras.config.set_floatx("float64")
    source, target, iterations = sys.argv[1:]
    random = np.random.default_rng(0)
    x = random.normal(size=(16, 2))
    if source:
        model = keras.models.load_model(f"{source}.keras")
    else:
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)])
        model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
        model.compile(mg.optimizers.LBFGS(memory=4), "mse")
    result = mg.fit_full_batch(model, x, np.sin(x[:, :1]), max_iterations=int(iterations), verbose=0)
    model.save(f"{target}.keras")
    np.save(target, np.concatenate([part.ravel() for part in result.x]))
"""


def test_a_run_resumes_in_new_processes_on_each_backend(tmp_path):
    script(RUN, "", tmp_path / "whole", 15)
    source = ""
    for backend in BACKENDS:
        script(RUN, source, source := tmp_path / backend, 5, backend=backend)
    np.testing.assert_allclose(np.load(f"{source}.npy"), np.load(tmp_path / "whole.npy"), atol=1e-9)
