import codebook
import pytest
from sample_layers import Total
from support import close, reloaded
from sweeps import sweep_on


@pytest.mark.slow
@sweep_on("torch", "True")
def test_a_codebook_survives_resets_and_is_read_by_a_decoder(jit, tmp_path):
    model, losses = codebook.trained(jit)
    close(losses, [(0 + 4 + 0.25 + 6.25) / 4, (0.25 + 2.25 + 0.0625 + 3.0625) / 4])
    codebook.check(model)
    codebook.check(reloaded(model, tmp_path))
    model.layers[1].reset_state()
    close(model.layers[1].state["codes"], [[-1], [1]])


def test_resettable_must_be_true_or_false():
    with pytest.raises(ValueError, match="`resettable='no'`"):
        Total(resettable="no")
