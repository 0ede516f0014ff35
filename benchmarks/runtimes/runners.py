"""Runs ONNX models on one runtime. It runs in that runtime's environment, without opdiff or onnx.

Each line of its input is a request in JSON, and each line of its output the answer: null, or why
the runtime refused.
"""

import json
import os
import sys

import numpy as np


def onnxruntime(model, feeds, names, scratch, optimise=True):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    ort.disable_telemetry_events()
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"]).run(names, feeds)


def openvino(model, feeds, names, scratch):
    # Importing OpenVINO imports its converter if it can, and that sends telemetry.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    try:
        from openvino import Core
    except ImportError:
        from openvino.runtime import Core

    core = Core()
    network = core.read_model(model)
    given = [feeds[next(iter(port.names & feeds.keys()))] for port in network.inputs]
    network.reshape({index: list(array.shape) for index, array in enumerate(given)})
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": "1"}
    results = core.compile_model(network, "CPU", settings)(given)
    return list(results.values())


def mnn(model, feeds, names, scratch):
    import _tools  # the converter itself: its wrapper, MNN.tools, reports each model to its makers
    from MNN import expr, nn

    converted = os.path.join(scratch, "model.mnn")
    _tools.mnnconvert(["mnnconvert", "-f", "ONNX", "--modelFile", model, "--MNNModel", converted])
    try:
        network = nn.load_module_from_file(converted, list(feeds), names)
    finally:
        os.remove(converted)
    given = []
    for array in feeds.values():
        dtype, kind = (np.float32, expr.float) if array.dtype.kind == "f" else (np.int32, expr.int)
        given.append(expr.const(array.astype(dtype), list(array.shape), expr.NCHW, kind))
    results = [expr.convert(result, expr.NCHW) for result in network.forward(given)]
    return [np.array(result.read()).reshape(result.shape) for result in results]


def opencv(model, feeds, names, scratch):
    import cv2

    cv2.setNumThreads(1)
    network = cv2.dnn.readNetFromONNX(model)
    for name, array in feeds.items():
        network.setInput(array, name)
    return network.forward(names)


def tract(model, feeds, names, scratch):
    import tract

    network = tract.onnx().load(model)
    given = [feeds[network.input_name(index)] for index in range(network.input_count())]
    for index, array in enumerate(given):
        dtype = f"{array.dtype.kind}{8 * array.itemsize}".replace("b8", "bool")
        network.set_input_fact(index, ",".join([*map(str, array.shape), dtype]))
    for index in range(network.output_count()):
        network.set_output_fact(index, None)
    return [result.to_numpy() for result in network.into_model().into_runnable().run(given)]


def serve(run, scratch):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # runtimes print
    for line in sys.stdin:
        model, names = json.loads(line)
        try:
            with np.load(os.path.join(scratch, "inputs.npz")) as feeds:
                results = run(model, dict(feeds), names, scratch)
            np.savez(os.path.join(scratch, "outputs.npz"), **dict(zip(names, results, strict=True)))
            refusal = None
        except Exception as error:
            refusal = f"{type(error).__name__}: {error}"
        print(json.dumps(refusal), file=answers)


if __name__ == "__main__":
    serve(globals()[sys.argv[1]], sys.argv[2])
