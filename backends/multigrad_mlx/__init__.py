"""multigrad's plugin for MLX, which `keras-mlx` makes a backend of Keras."""
