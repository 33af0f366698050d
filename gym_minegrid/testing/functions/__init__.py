"""Checks an advantage function or a policy loss against reference implementations."""
