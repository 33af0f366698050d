"""RL Zoo's training script with REINFORCE added: python rl_zoo.py --algo reinforce ..."""

import rl_zoo3
from rl_zoo3.train import train

from minegrid_agents import REINFORCE  # the import also registers the envs

rl_zoo3.ALGOS["reinforce"] = REINFORCE

if __name__ == "__main__":
    train()
