"""Models that ATC compiled, executed on their own weights, with only outputs dumped."""

import numpy as np
import pytest

import opdiff
from opdiff.formats.graphs import read_graph
from tests.support import DATA, extra, needs_shared

pytestmark = needs_shared
extra("torch")
device, measuring = extra("benchmarks.real_device"), extra("benchmarks.real_graphs")
VAE, SOURCE = DATA / "om/hh_om.om", DATA / "ascend310/hh.pb"
PRODUCTS = [
    *("recognition/d_h1/Conv2D", "recognition/d_h2/Conv2D", "recognition/w_stddev/MatMulmul"),
    *("recognition/w_mean/MatMuladd", "generation/z_matrix/MatMul"),
    *("generation/g_h1/conv2d_transposegeneration/Relu_1", "generation/g_h2/conv2d_transpose"),
]


def run(is_device, seed=0, faulty=None):
    def noisy(y):
        return y + 0.005 * np.sqrt(np.mean(y * y)) * np.random.default_rng(5).normal(size=y.shape)

    digits = np.fromfile(DATA / "ascend310/hh.bin", "f4").reshape(100, 784)
    return device.execute(read_graph(VAE), {"input": digits}, is_device, seed, {faulty: noisy})


@pytest.fixture(scope="module", params=["om", "manifest", "model"])
def compared(request, tmp_path_factory):
    """With the .om alone, with the types that a capture records, and with the model replayed."""
    folder = tmp_path_factory.mktemp("vae")
    if request.param == "om":
        device.write_reference(folder / "cpu", run(False))
    else:
        extra("tensorflow")
        opdiff.capture(
            SOURCE,
            folder / "cpu",
            inputs_from=device.write_dumps(folder / "npu", run(True)),
            graph=VAE,
        )
    options = {"jobs": 1, "use_model": request.param == "model"}
    return lambda dumps: opdiff.compare(dumps, folder / "cpu", VAE, **options)


@pytest.mark.parametrize("seed", [0, 1], ids=["seeded alike", "its own random numbers"])
def test_a_healthy_vae_agrees(compared, tmp_path, seed):
    result = compared(device.write_dumps(tmp_path / "npu", run(True, seed)))
    assert result.verdict == "agree", result.culprits
    assert {op.basis for op in result.ops if op.name in PRODUCTS} <= {"operator", "model"}


@pytest.mark.parametrize("faulty", PRODUCTS)
def test_slight_noise_is_put_in_its_product_alone(compared, tmp_path, faulty):
    result = compared(device.write_dumps(tmp_path / "npu", run(True, 1, faulty)))
    assert [culprit.op for culprit in result.culprits] == [faulty]


def test_fused_convolutions_replay_without_their_strides_or_their_types(tmp_path):
    graph = read_graph(DATA / "om/a3c_pong_model.om")
    dumps = device.write_dumps(
        tmp_path / "npu", device.execute(graph, measuring.feeds(graph), True)
    )
    reference = device.write_reference(
        tmp_path / "cpu", device.execute(graph, measuring.feeds(graph), False)
    )
    result = opdiff.compare(dumps, reference, graph, jobs=1)
    replayed = {op.name for op in result.ops if op.basis == "operator"}
    assert (result.verdict, replayed) == ("agree", {op.name for op in measuring.computing(graph)})


def test_expanded_nodes_pair_and_absorbed_transposes_replay(tmp_path):
    graph, result, replayed = measuring.executed("graphs/test.om.json", tmp_path)
    paired = {
        x.op.removeprefix("PartitionedCall_"): x.skip or x.reference_name for x in result.tensors
    }
    assert paired["Conv_52_Conv2D_12"] == "Conv_52:0"
    assert paired["RandomNormalLike_327_add_172"] == "RandomNormalLike_327:0"
    assert paired["trans_Cast_65PartitionedCall_RandomNormalLike_327_mul_171"] == "internal"
    assert result.verdict == "agree"
    assert {op.name for op in graph.ops.values() if measuring.is_float_product(op)} <= replayed
