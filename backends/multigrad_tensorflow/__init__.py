"""multigrad's plugin for TensorFlow."""
