"""Small Hugging Face models, built from a configuration, against a plain torch loop."""

import copy

import multigrad as mg
import keras
import numpy as np
import peft
import pytest
import torch
import transformers
from pages import run_page
from support import ROOT, close, numpy, reloaded
from torch_cases import assert_same_weights, made, plain_losses

pytestmark = [pytest.mark.extras, pytest.mark.slow]
IDS = np.random.default_rng(0).integers(1, 16, (12, 6)).astype("int32")
MASK = (np.arange(6) < np.arange(12)[:, None] % 3 + 4).astype("int32")
NEXT = np.roll(IDS, -1, 1)
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def gpt(dropout=0.0):
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(
        **sizes, **rates, bos_token_id=0, eos_token_id=0, initializer_range=0.3
    )
    module = transformers.GPT2LMHeadModel(config)
    module.gradient_checkpointing_enable()
    return module


def lora():
    module = gpt()
    module.gradient_checkpointing_enable({"use_reentrant": True})
    settings = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(module, settings)


def model_of(layer):
    ids, mask = keras.Input((6,), dtype="int32"), keras.Input((6,), dtype="int32")
    return keras.Model(
        [ids, mask], layer(input_ids=ids, attention_mask=mask, use_cache=False).logits
    )


@pytest.mark.parametrize("make", [gpt, lora])
def test_fit_follows_plain_torch(make, tmp_path):
    layer, module = mg.TorchLayer(made(make), name="gpt"), made(make)
    assert len(layer.trainable_weights) == sum(x.requires_grad for x in module.parameters())
    model = model_of(layer)
    model.compile(keras.optimizers.SGD(0.5), LOSS)
    model.fit([IDS, MASK], NEXT, batch_size=4, shuffle=False, verbose=0)

    def loss_of(ids, mask, targets):
        logits = module(input_ids=ids, attention_mask=mask, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten().long())

    plain_losses(
        module, loss_of, zip(*(np.split(x, 3) for x in (IDS, MASK, NEXT)), strict=True), 0.5
    )
    assert_same_weights(layer, module)
    loaded = reloaded(model, tmp_path, custom_objects={"gpt": make()})
    wanted = module.eval()(input_ids=torch.tensor(IDS), attention_mask=torch.tensor(MASK)).logits
    close(loaded.predict([IDS, MASK], verbose=0), wanted.detach().numpy(), 1e-5)


def test_with_dropout_the_gradient_is_that_of_the_loss_returned(float64):
    layer = mg.TorchLayer(made(lambda: gpt(0.3).double()), seed=0)
    weight, seed = layer.weights[0], layer.generator.state.numpy().copy()
    start, direction = weight.numpy().copy(), np.cos(np.arange(128.0)).reshape(16, 8)

    def loss(step=0.0):
        layer.generator.state.assign(seed)
        weight.assign(start + step * direction) if step else None
        return keras.ops.sum(
            keras.ops.sin(layer(input_ids=IDS, use_cache=False, training=True).logits)
        )

    slope = np.sum(numpy(mg.grad(loss, wrt=layer)()[0]) * direction)
    close(slope, (numpy(loss(1e-6)) - numpy(loss(-1e-6))) / 2e-6, 1e-5)


def test_an_encoder_s_whole_output_is_a_model_s():
    sizes = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 8,
    }
    module = transformers.BertForSequenceClassification(
        transformers.BertConfig(vocab_size=16, **sizes)
    ).eval()
    inputs = {
        name: keras.Input((6,), dtype="int32", name=name)
        for name in ("input_ids", "attention_mask")
    }
    model = keras.Model(inputs, mg.TorchLayer(module)(**inputs))
    data = {"input_ids": IDS, "attention_mask": MASK}
    wanted = module(**{name: torch.tensor(x) for name, x in data.items()}).logits.detach().numpy()
    close(model.predict(data, verbose=0).logits, wanted)
    close(model(data)["logits"], wanted)
    model.compile(keras.optimizers.Adam(0.02), {"logits": LOSS}, metrics={"logits": "accuracy"})
    losses = model.fit(data, {"logits": IDS[:, 0] % 2}, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]


def test_hidden_states_and_a_disabled_adapter():
    module = made(lora).eval()
    for each in module.parameters():
        each.data += 0.1 * each.requires_grad
    layer, wanted = mg.TorchLayer(module), copy.deepcopy(module)

    def both(module, call, ids):
        adapted = call(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states
        with module.disable_adapter():
            return adapted, call(input_ids=ids, use_cache=False).logits

    class Reference(keras.Model):
        def call(self, ids):
            return both(module, self.layer, ids)

    model = Reference()
    model.layer = layer
    with torch.no_grad():
        states, logits = both(wanted, wanted, torch.tensor(IDS))
    found = model.predict(IDS, verbose=0)
    close(np.stack(found[0]), torch.stack(states).numpy(), 1e-5)
    close(found[1], logits.numpy(), 1e-5)


def test_a_mixture_of_experts():
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    }
    config = transformers.MixtralConfig(
        vocab_size=16, num_hidden_layers=1, num_local_experts=3, **sizes
    )
    module = transformers.MixtralForCausalLM(config).eval()
    wanted = module(input_ids=torch.tensor(IDS)).logits.detach().numpy()
    close(mg.TorchLayer(module)(input_ids=IDS, use_cache=False).logits, wanted, 1e-5)


def test_a_decoder_s_cache_is_named():
    layer = mg.TorchLayer(module := gpt())
    with pytest.raises(ValueError, match=r"DynamicCache.*`use_cache=False`"):
        layer(input_ids=IDS)
    module.config.use_cache = False
    assert list(layer(input_ids=IDS)) == ["logits"]


def test_the_manual_s_example(tmp_path, monkeypatch):
    run_page(ROOT / "docs" / "foreign-code.md", tmp_path, monkeypatch, ("jax", "torch"))
