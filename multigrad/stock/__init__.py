"""`multigrad.portable`, which makes stock Keras give one run on every backend."""
