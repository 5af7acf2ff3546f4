"""The parts of `multigrad compare`. None of them imports Keras."""
