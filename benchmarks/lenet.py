"""LeNet-5 with the layer sizes of the Fashion-MNIST baselines in google/uncertainty-baselines."""

from torch import nn


def lenet(rate: float = 0.0) -> nn.Sequential:
    """With a `rate`, it has its own dropout wherever `fit` would drop rows."""
    layers = [
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(rate)),
        *(nn.Conv2d(6, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout2d(rate)),
        *(nn.Conv2d(16, 120, 5, padding=2), nn.ReLU(), nn.Flatten(), nn.Dropout(rate)),
        *(nn.Linear(120 * 7 * 7, 84), nn.ReLU(), nn.Dropout(rate), nn.Linear(84, 10)),
    ]
    return nn.Sequential(
        *(m for m in layers if rate or not isinstance(m, nn.Dropout | nn.Dropout2d))
    )
