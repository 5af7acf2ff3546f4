import numpy as np
import pytest
from gan import GAN, adam
from sample_optimizers import Momentum
from support import close, no_warning, reloaded
from sweeps import sweep_on

pytestmark = [pytest.mark.extras, pytest.mark.slow]
RUN = {"batch_size": 2, "verbose": 0}


@pytest.mark.parametrize("how", ["model", "weights"])
@sweep_on("tensorflow", "weights")
@sweep_on("jax", "model")
def test_a_gan_resumes_exactly(how, tmp_path):
    def gan():
        (model := GAN(width=4)).compile(adam(), Momentum(0.01))
        return model

    x = np.random.default_rng(0).uniform(size=(4, 64)).astype("float32")
    (whole := gan()).fit(x, shuffle=False, **RUN)
    with no_warning():
        if how == "model":
            resumed = reloaded(whole, tmp_path)
        else:
            whole.save_weights(path := tmp_path / "gan.weights.h5")
            (resumed := gan()).load_weights(path)
    for model in (whole, resumed):
        model.fit(x, shuffle=False, **RUN)
    close(np.concatenate(resumed.get_weights(), None), np.concatenate(whole.get_weights(), None), 0)
