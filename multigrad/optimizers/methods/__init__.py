"""The ready-made algorithms, in NumPy alone. They know nothing of Keras or of a plugin."""
