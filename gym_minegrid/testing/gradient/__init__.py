"""Checks a policy-gradient estimator against the exact gradient."""
