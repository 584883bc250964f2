import numpy as np
import torch
from torch import nn


class Track:
    def __init__(self, feature):
        self.feature = feature
        self.covariance = np.eye(32)


class Tracker:
    def __init__(self):
        self.max_age = 30
        self.active, self.removed = [], []

    def update(self, features):
        self.active += [Track(feature.copy()) for feature in features]
        self.removed.extend(self.active[: -self.max_age])
        self.active = self.active[-self.max_age :]


detector, tracker = nn.Linear(64, 256).eval(), Tracker()
with torch.inference_mode():
    for _ in range(500):
        tracker.update(detector(torch.randn(20, 64)).numpy())
