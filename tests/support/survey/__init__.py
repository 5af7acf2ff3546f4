"""A survey of stock Keras: do values and gradients agree between the backends?

    cd tests/support && python -m survey --help

Each case runs in one process per backend, and takes gradients by the engine's own autodiff, as `fit` does.
"""
