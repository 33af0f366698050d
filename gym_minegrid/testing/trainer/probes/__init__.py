"""Behavioural probes: infer faults from the policy that a trainer learns."""
