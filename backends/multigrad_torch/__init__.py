"""multigrad's plugin for PyTorch.

A rule becomes a `torch.autograd.Function`. `plugin.py` joins the parts. The main workarounds:

- Dynamo would interpret an op's bytecode, so the call enters its graph as one node (`compiler.py`).
- An outermost transform drops its graph, and marks the result so that `backward` refuses it (`released.py`).
- Fused normalizations have wrong higher derivatives (`fused.py`).
- `x += y` would edit a tensor that others hold (`immutable.py`).
"""
