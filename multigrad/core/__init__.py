"""An op: how it is declared, called, checked and saved."""
