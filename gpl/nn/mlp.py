"""A multilayer perceptron."""

from torch import nn


def build_mlp(input_size: int, width: int, output_size: int, depth: int = 3) -> nn.Sequential:
    """Return a multilayer perceptron with SiLU activations and a linear output layer.

    Args:
        input_size: The number of input features.
        width: The number of units in each hidden layer.
        output_size: The number of output features.
        depth: The number of hidden layers.
    """
    layers = [nn.Linear(input_size, width), nn.SiLU()]
    for _ in range(depth - 1):
        layers += [nn.Linear(width, width), nn.SiLU()]
    return nn.Sequential(*layers, nn.Linear(width, output_size))
