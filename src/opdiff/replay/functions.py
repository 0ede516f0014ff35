"""Functions that kernels, layers and variants share."""

import math
from functools import reduce

import numpy as np

from opdiff.core.dtypes import Array


def erf(x: Array) -> Array:
    """Abramowitz and Stegun 7.1.26, good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)
    return np.sign(x) * (1 - reduce(lambda y, c: (y + c) * t, series, 0 * t) * np.exp(-x * x))


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def hard_sigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x / 6 + 0.5, 0, 1))


def gelu_gate(x: Array, form: str) -> Array:
    """What GELU multiplies its input by, in the form "tanh", "sigmoid" or else the exact one."""
    if form == "tanh":
        return sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x))
    return sigmoid(1.702 * x) if form == "sigmoid" else (1 + erf(x * math.sqrt(0.5))) / 2


def gelu(x: Array, form: str) -> Array:
    return np.asarray(x * gelu_gate(x, form))
