from stable_baselines3 import A2C


class DecayingA2C(A2C):
    def __init__(self, *args, decay=0.999, **kwargs):
        super().__init__(*args, **kwargs)
        self.decay = decay

    def train(self):
        super().train()
        self.ent_coef *= self.decay
