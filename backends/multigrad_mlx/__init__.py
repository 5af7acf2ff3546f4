"""multigrad's plugin for MLX, which `keras-mlx` makes a backend of Keras.

A rule becomes an `mx.custom_function`. `plugin.py` joins the parts. The main workarounds:

- `mx.vmap` drops the backward, so the function maps itself (`rules.py`).
- No pullback outlives its function, so each pull runs the function again (`autodiff.py`).
- After an inner derivative, computing a value drops the outer one's graph (`retention.py`).
- Code that needs values abandons its trace, and runs uncompiled (`traces.py`).

The manual lists the limits that can change a result. These cost time or memory:

- On a CPU, MLX calls `g++` for each kernel that it fuses, so a model's first step takes some seconds.
- A step that must run uncompiled turns its model's `jit_compile` off. Meanwhile, no thread compiles.
- Under `multigrad.vmap`, host code, solves and grouped convolutions run once for each row.
- A function of `multigrad.jit` runs uncompiled if it reads a value, as `float(x)` does, or draws from
  `mx.random`. In a layer, such a read needs `jit_compile=False`.
- An uncompiled loop that never reads a running sum, such as a metric, keeps its whole graph.
- A checkpoint saves no memory inside a map, or if its function closes over a differentiated tensor. Make
  that tensor an argument, a weight or a part of the carry. `keras.remat` never saves any.
- Uncompiled, time grows with the square of the number of checkpoints: 400 take 7 s.
- Under `multigrad.portable`, max pooling is several times slower.

These raise an error:

- Gradients of `cholesky`, `cholesky_inverse`, `eig`, `eigh`, `inv`, `lstsq`, `lu_factor`, `pinv`, `qr`,
  `svd`, the matrix norms that need singular values, `segment_prod`, and `scatter_update` with "mul". So do
  those of `solve` and `solve_triangular` by the matrix, and of `perspective_transform` by its points. Write
  an op with a backward of your own.
- Forward mode and second derivatives of `ops.det`.
- Forward mode through a backward that solves a system or differentiates an op. Pass `linear=True`.
- `angle` of complex numbers. Use `arctan2` of the two parts.
- `RandomCrop` in training. Crop in a `tf.data` pipeline.
- An op under `mx.compile(shapeless=True)`, and code that needs values under `mx.compile`, `mx.vmap` or
  `ops.vectorized_map`.
- A pullback whose function reads an array that has since been edited in place.
- Computing an array on another thread than the one that made it. Convert it to NumPy first.
"""
