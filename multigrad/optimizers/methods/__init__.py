"""The ready-made algorithms, in NumPy and SciPy. They know nothing of Keras or of a plugin."""
