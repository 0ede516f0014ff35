"""Random ONNX graphs, on a device that is NumPy's own float16 arithmetic."""

import numpy as np
import pytest

from opdiff.emulation.builder import Builder
from tests.diagnosis.runs import NpyDevice, blamed, normal

WIDTH, DEPTH = 32, 8


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


# Each type's function, and its second operand.
NODES = {
    "Abs": (np.abs, None),
    "Add": (np.add, "earlier"),
    "MatMul": (np.matmul, (WIDTH, WIDTH)),
    "Max": (np.maximum, "earlier"),
    "Mul": (np.multiply, "earlier"),
    "Relu": (lambda x: np.maximum(x, 0), None),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), None),
    "Sin": (np.sin, None),
    "Softmax": (softmax, None),
    "Sub": (np.subtract, (WIDTH,)),
    "Tanh": (np.tanh, None),
}


def run(folder, seed, faulty=None):
    rng, net, x = np.random.default_rng(seed), Builder(), normal(24, WIDTH, seed=seed)
    values, results, last = {"x": x.astype("f2")}, {}, "x"
    for number, kind in enumerate(map(str, rng.choice(list(NODES), DEPTH))):
        (function, second), name, operands = NODES[kind], f"n{number}", [last]
        if second == "earlier":
            operands.append(str(rng.choice(list(values))))
        elif second:
            operands.append(normal(*second, seed=number, scale=0.2))
        with np.errstate(over="ignore"):
            result = function(
                *(values[v] if isinstance(v, str) else v.astype("f2") for v in operands)
            )
        last = net.add(kind, name, *operands)
        values[last] = results[name] = (result * np.float32(1.03 if name == faulty else 1)).astype(
            "f2"
        )
    device = NpyDevice(folder, net, [last], x)
    for name, result in results.items():
        device.save(name, result)
    return device.compare()


@pytest.mark.parametrize("seed", range(20))
def test_a_healthy_graph_is_never_blamed(tmp_path, seed):
    result = run(tmp_path, seed)
    assert (result.verdict, blamed(result)) == ("agree", [])


@pytest.mark.parametrize("seed", range(20))
def test_a_gain_of_3_percent_is_found_wherever_it_is(tmp_path, seed):
    faulty = f"n{seed % DEPTH}"
    assert blamed(run(tmp_path, seed, faulty)) == [(faulty, "scale")]
