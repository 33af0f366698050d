"""The learning rule, independent of any backend: episodes, rollouts, returns and the update."""
