"""Runs single Caffe layers in OpenCV, as a program that answers on its standard streams.

OpenCV reads its memory setting once per process, and with the wrong one it silently reuses blobs.
It can also crash on a damaged model. Hence a process of its own.
"""

import json
import os
import sys
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

Arrays = Sequence[np.ndarray[Any, Any]]


def send(stream: IO[bytes], about: Any, arrays: Arrays) -> None:
    """A line of JSON, then each array's bytes."""
    described = [(array.dtype.str, array.shape) for array in arrays]
    stream.write(json.dumps([about, described]).encode() + b"\n")
    for array in arrays:
        stream.write(np.ascontiguousarray(array).reshape(-1).data)
    stream.flush()


def receive(stream: Any) -> tuple[Any, Arrays]:
    if not (line := stream.readline()):
        raise EOFError
    about, described = json.loads(line)
    arrays = [np.empty(shape, dtype) for dtype, shape in described]
    if any(stream.readinto(array.reshape(-1)) != array.nbytes for array in arrays):
        raise EOFError
    return about, arrays


def _forward(cv2: Any, bottoms: list[str], tops: list[str], arrays: Arrays) -> Arrays:
    text, weights, *inputs = arrays
    net = cv2.dnn.readNetFromCaffe(text, weights)
    net.enableFusion(False)
    net.enableWinograd(False)
    for name, array in zip(bottoms, inputs, strict=True):
        net.setInput(cv2.Mat(array, wrap_channels=False), name)
    # The layer has its first top's name. A convolution becomes one layer for each top.
    layers = [top for top in tops if net.getLayerId(top) >= 0]
    return [array for found in net.forwardAndRetrieve(layers) for array in found]


def main() -> None:
    os.environ["OPENCV_DNN_DISABLE_MEMORY_OPTIMIZATIONS"] = "1"
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # OpenCV logs there
    import cv2

    while True:
        try:
            (bottoms, tops), arrays = receive(sys.stdin.buffer)
            send(answers, None, _forward(cv2, bottoms, tops, arrays))
        except cv2.error as error:
            send(answers, str(error), [])
        except EOFError:
            return


if __name__ == "__main__":
    main()
