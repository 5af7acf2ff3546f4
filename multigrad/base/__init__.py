"""What needs no plugin: nests, errors, the mode, hooks, and the private side of Keras."""
