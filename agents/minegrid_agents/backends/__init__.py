"""The backends that run the networks, torch and compiled, and the selection between them."""
