"""What a view keeps when it is saved or baked."""

import multigrad as mg
import keras
import numpy as np
from inner_models import OUTPUT, Gain, X, doubled, network, register, scaling
from keras import layers
from support import close, reloaded

ONE = np.ones((1, 1), "float32")


@register
class Pair(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.a, self.b = scaling(1), scaling(1)

    def call(self, x):
        return self.b(self.a(x) + 1)


def test_a_saved_view_finds_its_weight_after_a_layer_was_replaced(tmp_path):
    model = Pair()
    model.a = scaling(3)
    model(ONE)
    view = mg.rewrite(model, weights={model.b: doubled})
    for each in (view, reloaded(view, tmp_path), view.bake()):
        close(each(ONE), [[8]])


def test_a_saved_view_keeps_a_lora_layer_s_weights_apart(tmp_path):
    model = keras.Sequential([keras.Input((1,)), lora := scaling(3)])
    lora.enable_lora(1)
    lora.lora_kernel_a.assign(ONE)
    lora.lora_kernel_b.assign(ONE)
    for key, wanted in [("*/kernel", 7), ("*/lora_kernel_a", 5)]:
        close(reloaded(mg.rewrite(model, weights={key: doubled}), tmp_path)(ONE), [[wanted]])


def test_a_view_and_its_original_are_saved_in_one_model(tmp_path):
    model, *_ = network()
    x = keras.Input((2,))
    both = keras.Model(x, model(x) + mg.rewrite(model, weights={"second/*": doubled})(x))
    loaded = reloaded(both, tmp_path)
    close(loaded(X), 3 * OUTPUT, 1e-5)
    assert len(loaded.weights) == 3


def test_baking_keeps_what_is_no_weight():
    scaler, lora = layers.Normalization(), scaling(3)
    scaler.adapt(np.float32([[-1], [3]]))
    lora.enable_lora(1)
    lora.lora_kernel_a.assign(ONE)
    lora.lora_kernel_b.assign(ONE)
    model = keras.Sequential([keras.Input((1,)), scaler, lora, layers.Activation(doubled), Gain()])
    plain = mg.rewrite(model, weights={"*/kernel": doubled}).bake()
    assert type(plain) is keras.Sequential and not plain.compiled
    close(plain(5 * ONE), [[2 * 7 * 2]])
    close(model(5 * ONE), [[2 * 4 * 2]])


def test_a_quantized_unit_of_zeros_loads_as_zero(tmp_path):
    def view_of(kernel):
        model = keras.Sequential([keras.Input((1,)), layers.Dense(2, use_bias=False)])
        model.set_weights([np.float32(kernel)])
        return mg.rewrite(model, weights={"*/kernel": mg.parametrizations.Quantize(4, axis=-1)})

    view, other = view_of([[7, 0]]), view_of([[1, 1]])
    other.set_weights(view.get_weights())
    for each in (reloaded(view, tmp_path), other):
        close(each(ONE), [[7 * 1.001, 0]])  # The step is 1.001·max/7.
