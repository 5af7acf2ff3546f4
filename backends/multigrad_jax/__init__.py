"""multigrad's plugin for JAX.

A rule becomes a `jax.custom_vjp` with symbolic zeros. `plugin.py` joins the parts. The main workarounds:

- Staged forward mode fails without naming the op, so a small primitive fails first (`refusals.py`).
- Assignments inside `vjp` must leave the trace as results (`autodiff.py`).
- An eager loop would compile at each call, so it is cached by what it computes (`eager_loops.py`).
- A cached trace would keep a variable's old value (`caches.py`).
"""
