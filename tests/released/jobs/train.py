"""The script behind the released records of `fit` and `run`. Editing it would outdate them."""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--leak", action="store_true")
flags = parser.parse_args()

model = nn.Sequential(nn.Conv2d(1, 256, 1), nn.ReLU(), nn.Conv2d(256, 4, 1)).cuda()
optimizer = torch.optim.Adam(model.parameters())
pictures = TensorDataset(torch.zeros(1, 1, 64, 64).expand(2000, -1, -1, -1))
predictions = []
for _ in range(2):
    model.train()
    for (images,) in DataLoader(pictures, flags.batch_size):
        optimizer.zero_grad()
        model(images.cuda()).mean().backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        for (images,) in DataLoader(pictures, flags.batch_size):
            prediction = model(images.cuda())
            if flags.leak:
                predictions.append(prediction)
