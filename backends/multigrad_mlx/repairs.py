"""What `multigrad.portable` need not repair on MLX."""

RIGHT_IN_KERAS: list[str] = []
