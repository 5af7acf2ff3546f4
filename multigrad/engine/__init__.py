"""What an engine must do, and the helpers built directly on that."""
