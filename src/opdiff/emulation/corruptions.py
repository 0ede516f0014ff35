"""What each fault does to a tensor. Each imitates a way in which real devices go wrong."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from onnx import helper

from opdiff.core.dtypes import FLOAT16, Array
from opdiff.emulation.compiler import Instruction
from opdiff.emulation.device import EmulatedChip
from opdiff.emulation.storage import Buffer, rounded
from opdiff.emulation.trace import rms
from opdiff.frameworks.onnx_nodes import attributes

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BLOCK = 16  # elements: the device moves memory in 32 bytes


class FaultSite(NamedTuple):
    """A tensor as the healthy device makes it, and how hard to hit it."""

    device: EmulatedChip
    step: Instruction
    inputs: list[Buffer]
    sound: Buffer
    strength: float
    rng: np.random.Generator

    @property
    def x(self) -> Array:
        return self.sound.widened

    def stale(self, count: int) -> Array:
        """What an earlier tensor left in memory."""
        return self.rng.normal(0, rms(self.x) * self.rng.uniform(0.5, 4), count)

    def in_memory(self, span: Callable[[int], slice], fill: Callable[[int], Array]) -> Array:
        """The tensor after a span of it, counted in the device's order, is filled."""
        stored = self.sound.recipe.pack(self.x)
        cells = stored.reshape(-1)[span(stored.size)]
        cells[:] = fill(cells.size)
        return self.sound.recipe.unpack(stored)

    def last_blocks(self, size: int) -> slice:
        return slice(int(size * (1 - self.strength)) // _BLOCK * _BLOCK, None)

    def some_blocks(self, size: int) -> slice:
        length = max(round(size * self.strength / _BLOCK), 1) * _BLOCK
        start = int(self.rng.integers(max((size - length) // _BLOCK, 1))) * _BLOCK
        return slice(start, start + length)

    def sign(self) -> int:
        return int(self.rng.choice((-1, 1)))


def swapped_channels(site: FaultSite) -> Array:
    """OpenCV reads BGR."""
    return np.flip(site.x, 1 if site.x.shape[1] == 3 else -1)


def _statistics(x: Array) -> tuple[Array, Array]:
    mean, std = np.array(IMAGENET_MEAN, np.float32), np.array(IMAGENET_STD, np.float32)
    if x.ndim == 4 and x.shape[1] == 3:
        return mean[:, None, None], std[:, None, None]
    return (mean, std) if x.shape[-1] == 3 else (mean.mean(), std.mean())


def unnormalised(site: FaultSite) -> Array:
    mean, std = _statistics(site.x)
    return site.x * std + mean


def raw_pixels(site: FaultSite) -> Array:
    return unnormalised(site) * 255


def normalised_twice(site: FaultSite) -> Array:
    """By the host, then by AIPP."""
    mean, std = _statistics(site.x)
    return (site.x - mean) / std


def channels_last(site: FaultSite) -> Array:
    return np.moveaxis(site.x, 1, -1).reshape(site.x.shape)


def transposed(site: FaultSite) -> Array:
    return np.swapaxes(site.x, -1, -2).reshape(site.x.shape)


def left_tiled(site: FaultSite) -> Array:
    """A TransData that copies its input's bytes."""
    source = site.inputs[0]
    return source.recipe.pack(source.widened).reshape(-1)[: site.x.size].reshape(site.x.shape)


def padded_rows(site: FaultSite) -> Array:
    """Rows are written at an aligned pitch, and read without it."""
    rows = np.pad(site.x.reshape(-1, site.x.shape[-1]), ((0, 0), (0, round(site.strength))))
    return rows.reshape(-1)[: site.x.size].reshape(site.x.shape)


def scaled(site: FaultSite) -> Array:
    return site.x * (1 + site.strength) ** site.sign()


def shifted(site: FaultSite) -> Array:
    return site.x + site.sign() * site.strength * rms(site.x)


def unchanged(site: FaultSite) -> Array:
    """Storing the rescaled model's result does the harm."""
    return site.x


def flushed(site: FaultSite) -> Array:
    """A vector unit without subnormal numbers."""
    return np.where(np.abs(site.x) < FLOAT16.least_normal, 0, site.x)


def scattered_nan(site: FaultSite) -> Array:
    x = site.x.copy()
    x.flat[site.rng.integers(x.size, size=max(round(x.size * site.strength), 1))] = np.nan
    return x


def block_of_nan(site: FaultSite) -> Array:
    """Uninitialised memory."""
    return site.in_memory(site.some_blocks, lambda count: np.full(count, np.nan))


def clipped(site: FaultSite) -> Array:
    """A calibrated range that the data exceeds."""
    limit = np.abs(site.x).max() * (1 - site.strength)
    return np.clip(site.x, -limit, limit)


def coarsened(site: FaultSite) -> Array:
    step = site.strength * rms(site.x) or 1
    return np.round(site.x / step) * step


def zero_tail(site: FaultSite) -> Array:
    """The last tile is never computed."""
    return site.in_memory(site.last_blocks, np.zeros)


def stale_tail(site: FaultSite) -> Array:
    return site.in_memory(site.last_blocks, site.stale)


def zero_range(site: FaultSite) -> Array:
    """One core's share of the work is lost."""
    return site.in_memory(site.some_blocks, np.zeros)


def stale_range(site: FaultSite) -> Array:
    return site.in_memory(site.some_blocks, site.stale)


def _one_channel(site: FaultSite, change: Callable[[Array], Array]) -> Array:
    x = site.x.copy()
    letters = str(site.sound.info.origin_layout)
    axis = letters.index("C") if len(letters) == x.ndim and "C" in letters else -1
    channels = np.moveaxis(x, 1 if letters.startswith("NC") else axis, 0)
    index = site.rng.integers(len(channels))
    channels[index] = change(channels[index])
    return x


def zero_channel(site: FaultSite) -> Array:
    return _one_channel(site, np.zeros_like)


def scaled_channel(site: FaultSite) -> Array:
    """One wrong per-channel parameter."""
    return _one_channel(site, lambda channel: channel * (1 + site.strength) ** site.sign())


def shifted_channel(site: FaultSite) -> Array:
    return _one_channel(site, lambda channel: channel + site.sign() * site.strength * rms(site.x))


def spiked(site: FaultSite) -> Array:
    """Flipped exponent bits."""
    x = site.x.copy()
    places = site.rng.integers(x.size, size=site.rng.integers(1, 9))
    gains = site.rng.choice((-1, 1), places.size) * site.rng.uniform(0.5, 1, places.size)
    x.flat[places] += gains * site.strength * rms(x)
    return x


def relative_noise(site: FaultSite) -> Array:
    """A fast, approximate kernel."""
    return site.x * (1 + site.strength * site.rng.standard_normal(site.x.shape, np.float32))


def added_noise(site: FaultSite) -> Array:
    """A narrow accumulator: the error does not shrink with the result, but ReLU's zeros stay."""
    noise = site.strength * rms(site.x) * site.rng.standard_normal(site.x.shape, np.float32)
    noisy = site.x + noise
    return noisy if site.x.min() < 0 else np.maximum(noisy, 0) * (site.x > 0)


def other_coordinates(site: FaultSite) -> Array:
    assert site.step.kernel
    node, key = site.step.kernel.body[0], "coordinate_transformation_mode"
    attrs = attributes(node)
    current = attrs.get(key, "half_pixel").removeprefix("pytorch_")
    modes = [mode for mode in ("align_corners", "asymmetric", "half_pixel") if mode != current]
    attrs[key] = modes[site.rng.integers(len(modes))]
    other = helper.make_node(node.op_type, node.input, node.output, node.name, **attrs)
    return site.device.compute(site.step, site.inputs, [other])[0]


def _layer_norm(site: FaultSite, epsilon: float, hold: Callable[[Array], Array]) -> Array:
    x = site.inputs[0].widened.reshape(site.x.shape)
    gamma, *beta = (buffer.widened for buffer in site.inputs[1:])
    axes = tuple(range(site.step.op.attrs["begin_norm_axis"], x.ndim))
    centred = hold(x - x.mean(axes, keepdims=True))
    variance = hold(hold(centred * centred).mean(axes, keepdims=True))
    return centred / np.sqrt(variance + epsilon) * gamma + sum(beta)


def other_epsilon(site: FaultSite) -> Array:
    return _layer_norm(site, site.strength, np.asarray)


def narrow_layer_norm(site: FaultSite) -> Array:
    """A LayerNorm that squares in float16."""

    def hold(values: Array) -> Array:
        return rounded(values, FLOAT16, site.device.overflow).astype(np.float32)

    return _layer_norm(site, site.step.op.attrs["epsilon"], hold)
