"""Says where an engine's own error came from, and what usually mends it."""


def add_hint(error: Exception, owner: str, hint: str) -> None:
    """Extends the message in place, unless it names `owner`. Keras would drop an exception's notes."""
    if not isinstance(error, (TypeError, ValueError, RuntimeError)) or not error.args:
        return
    message = error.args[0]
    if isinstance(message, str) and owner not in message and hint not in message:
        error.args = (f"{message}\nRaised in {owner}. {hint}", *error.args[1:])
