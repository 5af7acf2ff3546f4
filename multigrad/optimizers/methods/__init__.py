"""The ready-made algorithms, in NumPy and SciPy. They know nothing of Keras or of a plugin.

Each is a state machine that takes one evaluation per step, and `fit` runs it through a host call.
"""
