"""The compiled backend, and the training loop that simulates an MDP's tables, built with numba.

`network` and `backend` replace torch for a small ReLU network or a table; `eligibility` decides
whether they may, and `adapter` copies the weights. `simulation` replaces stepping the envs, and
`envs` decides whether it may. `loop` alternates simulation and update; `driver` calls it, and
`transfer` copies the envs' state in and out.
"""
