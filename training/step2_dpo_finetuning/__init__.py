"""Direct preference optimisation, an alternative to steps 2 and 3."""
