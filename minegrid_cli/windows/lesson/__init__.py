"""The corridor lesson: a visualisation of `gym_minegrid.learner`."""
