"""The model behind a released record of `probe`. Editing it would outdate that."""

from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(3, 32, 3)
        self.history = []

    def forward(self, images):
        features = self.layer(images)
        self.history.append(features.detach().mean(1))
        return features
