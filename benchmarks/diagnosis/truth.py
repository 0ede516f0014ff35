"""What really happened in a run, measured with NumPy and with none of opdiff's judgement."""

import numpy as np

FLOAT16_LARGEST = 65504
MASK = 1e30  # an attention mask is meant to be out of range
SPOILED = 0.05  # an output's RMS error, relative to its spread


def spelled(name):
    """A node's name in a file's name."""
    return name.replace("/", "_").replace(".", "_")


def saved(folder):
    """The NAME.SLOT.TIMESTAMP.npy files of a folder, by name and slot."""
    parts = {path: path.name.split(".") for path in folder.glob("*.*.*.npy")}
    return {(name, int(slot)): path for path, (name, slot, *_) in parts.items()}


def sizes(actual, expected):
    """The RMS error and the worst element's, both relative."""
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    rms, error = np.sqrt(np.mean(expected**2)), np.abs(actual - expected)
    return np.sqrt(np.mean(error**2)) / rms, np.max(error / (np.abs(expected) + rms))


def is_beyond_rounding(error, peak, precision):
    return error >= 4 * precision.roundoff or peak >= 32 * precision.roundoff


def output_error(actual, expected):
    """Infinite for another shape, and for values that are not finite."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    expected = expected.astype(np.float64)
    return float(np.sqrt(np.mean((actual - expected) ** 2)) / expected.std())


def is_out_of_range(actual, expected):
    """Whether it is saturated or not finite where the reference holds an ordinary number."""
    if actual.dtype.kind != "f":
        return False
    lost = ~np.isfinite(actual)
    if actual.dtype == np.float16:
        lost |= np.abs(actual) == FLOAT16_LARGEST
    ordinary = np.abs(expected) < MASK
    return bool(np.any(lost & (ordinary if actual.shape == expected.shape else ordinary.all())))


def facts(model, dump, reference):
    """The worst output's error, and the nodes that leave the range from inputs within it."""
    ours, theirs = saved(dump), saved(reference)
    errors, overflows, lost = [], [], set()
    outputs = {info.name for info in model.graph.output}
    for node in model.graph.node:
        for slot, value in enumerate(node.output):
            if (port := (spelled(node.name), slot)) not in ours:
                continue
            actual, expected = np.load(ours[port]), np.load(theirs[port])
            if value in outputs:
                errors.append(output_error(actual, expected))
            if is_out_of_range(actual, expected):
                if lost.isdisjoint(node.input):
                    overflows.append(node.name)
                lost.add(value)
    return {"output_error": max(errors), "overflows": overflows}
