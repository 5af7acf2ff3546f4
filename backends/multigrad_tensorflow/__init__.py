"""multigrad's plugin for TensorFlow.

A rule becomes a `tf.custom_gradient`. `plugin.py` joins the parts. The main workarounds:

- Forward mode and `vectorized_map` drop the rule, so a `PreventGradient` node refuses them (`rules.py`).
- TensorFlow keeps gradient functions for ever, so the graph owns their data (`rules.py`).
- Some of its own gradients are silently missing or wrong (`gaps.py`, `images.py`, `transposes.py`).
- Its gradient of a loop serves only for a first derivative (`loops.py`).
"""
