import multigrad as mg
import codebook
import numpy as np
import pytest
from sample_layers import Total
from support import close, reloaded


@pytest.mark.parametrize("jit", [False, True])
def test_a_codebook_survives_resets_and_is_read_by_a_decoder(jit, tmp_path):
    model, losses = codebook.trained(jit)
    close(losses, [(0 + 4 + 0.25 + 6.25) / 4, (0.25 + 2.25 + 0.0625 + 3.0625) / 4])
    codebook.check(model)
    codebook.check(reloaded(model, tmp_path))
    model.layers[1].reset_state()
    close(model.layers[1].state["codes"], [[-1], [1]])


def test_a_subclass_keeps_its_own_attributes_of_those_names():
    class Older(Total):
        def __init__(self, resettable, **kwargs):
            super().__init__(**kwargs)
            self.resettable, self.state_tensors = resettable, "mine"

    layer = Older(resettable=False, streams=1)
    layer(np.ones((1, 1)))
    mg.reset_states(layer)
    assert layer.state_tensors == "mine" and layer.state.tolist() == [[0]]
    with pytest.raises(ValueError, match="`resettable='no'`"):
        Total(resettable="no")
