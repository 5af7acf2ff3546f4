"""`multigrad.portable`, which makes stock Keras give one run on every backend.

`switch.py` gives handlers to the hooks of `base/hooks.py`, and the other modules supply those handlers.
Each repair is written in `keras.ops`, so a new engine gets them all.
"""
