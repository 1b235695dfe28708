"""A small image classifier with seeded weights."""

import torch
from torch import nn


def build():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * 8 * 8, 10),
    )
    return model, (torch.randn(2, 3, 16, 16),)
