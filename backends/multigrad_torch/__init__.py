"""multigrad's plugin for PyTorch."""
