"""What needs no plugin: nests, argument checks, saved values, and the private side of Keras."""
