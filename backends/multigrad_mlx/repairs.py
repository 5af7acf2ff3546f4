"""What `multigrad.portable` needs to know about MLX."""

_RIGHT_IN_KERAS = """
image.perspective_transform image.resize image.sobel_edges linalg.cholesky_inverse linalg.det
nn.dot_product_attention nn.gelu nn.hard_sigmoid nn.hard_tanh nn.one_hot nn.selu nn.sparse_sigmoid
numpy.absolute numpy.argmax numpy.hypot numpy.ldexp numpy.nanmedian numpy.nanpercentile
numpy.nonzero numpy.percentile numpy.ravel
"""
RIGHT_IN_KERAS = _RIGHT_IN_KERAS.split()
