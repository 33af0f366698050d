"""Identify the estimator and the losses from the gradients of the first updates."""
