"""A timm bottleneck ResNet, with its published weights, in three frameworks.

Exporters fold BatchNorm into the weights. Here it is left for the device.
"""

import itertools

import numpy as np
from huggingface_hub import hf_hub_download

from opdiff.emulation.builder import Builder
from opdiff.formats import caffemodel

INPUT = "pixel_values"


def onnx(repository):
    net = _Onnx()
    x = _resnet(repository, net, INPUT)
    model = net.net.model("resnet50", {INPUT: ["batch", 3, 224, 224]}, {x: ["batch", 1000]})
    return model.SerializeToString()


def frozen_graph(repository):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [None, 224, 224, 3], INPUT)
        _resnet(repository, _TensorFlow(tf), x)
    return graph.as_graph_def().SerializeToString()


def caffe(repository):
    """The network's text, and its weights."""
    net = _Caffe()
    _resnet(repository, net, INPUT)
    return "\n".join(net.lines).encode(), caffemodel.encode(net.blobs)


def _resnet(repository, net, x):
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download(repository, "model.safetensors"))

    def conv_bn(x, conv, bn, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = net.conv(conv, x, kernel, stride, kernel.shape[-1] // 2)
        statistics = ("weight", "bias", "running_mean", "running_var")
        return net.batch_norm(bn, x, *(weights[f"{bn}.{s}"] for s in statistics))

    def bottleneck(x, at, stride):
        y = net.relu(f"{at}.act1", conv_bn(x, f"{at}.conv1", f"{at}.bn1"))
        y = net.relu(f"{at}.act2", conv_bn(y, f"{at}.conv2", f"{at}.bn2", stride))
        y = conv_bn(y, f"{at}.conv3", f"{at}.bn3")
        if f"{at}.downsample.0.weight" in weights:
            x = conv_bn(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        return net.relu(f"{at}.act3", net.add(f"{at}.add", y, x))

    x = net.max_pool("maxpool", net.relu("act1", conv_bn(x, "conv1", "bn1", 2)))
    for stage in range(1, 5):
        for block in itertools.count():
            if f"layer{stage}.{block}.conv1.weight" not in weights:
                break
            x = bottleneck(x, f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1)
    return net.head(x, weights["fc.weight"], weights["fc.bias"])


class _Onnx:
    def __init__(self):
        self.net = Builder()

    def conv(self, name, x, kernel, stride, pad):
        return self.net.add("Conv", name, x, kernel, strides=[stride] * 2, pads=[pad] * 4)

    def batch_norm(self, name, x, *statistics):
        return self.net.add("BatchNormalization", name, x, *statistics)

    def relu(self, name, x):
        return self.net.add("Relu", name, x)

    def add(self, name, x, y):
        return self.net.add("Add", name, x, y)

    def max_pool(self, name, x):
        return self.net.add("MaxPool", name, x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def head(self, x, weights, bias):
        x = self.net.add("Flatten", "flatten", self.net.add("GlobalAveragePool", "global_pool", x))
        return self.net.add("Gemm", "fc", x, weights, bias, transB=1)


class _TensorFlow:
    def __init__(self, tf):
        self.tf = tf

    def conv(self, name, x, kernel, stride, pad):
        filters, name = kernel.transpose(2, 3, 1, 0), name.replace(".", "/")
        return self.tf.nn.conv2d(x, filters, stride, self._padding(pad), name=name)

    def batch_norm(self, name, x, *statistics):
        options = {"epsilon": 1e-5, "is_training": False, "name": name.replace(".", "/")}
        return self.tf.nn.fused_batch_norm(x, *statistics, **options)[0]

    def relu(self, name, x):
        return self.tf.nn.relu(x, name.replace(".", "/"))

    def add(self, name, x, y):
        return self.tf.add(x, y, name.replace(".", "/"))

    def max_pool(self, name, x):
        return self.tf.nn.max_pool(self.tf.pad(x, self._padding(1)), 3, 2, "VALID", name=name)

    def head(self, x, weights, bias):
        x = self.tf.matmul(self.tf.reduce_mean(x, [1, 2], name="global_pool"), weights.T, name="fc")
        return self.tf.nn.bias_add(x, bias, name="logits")

    def _padding(self, pad):
        return [[0, 0], [pad, pad], [pad, pad], [0, 0]]


class _Caffe:
    """As in the published ResNets, BatchNorm, Scale and ReLU work in place."""

    def __init__(self):
        self.lines = [f'input: "{INPUT}" input_shape {{ dim: [1, 3, 224, 224] }}']
        self.blobs = {}

    def conv(self, name, x, kernel, stride, pad):
        sizes = f"num_output: {len(kernel)} kernel_size: {kernel.shape[-1]} stride: {stride}"
        stated = f"convolution_param {{ {sizes} pad: {pad} bias_term: false }}"
        return self._layer(name, "Convolution", [x], name, stated, kernel)

    def batch_norm(self, name, x, gamma, beta, mean, variance):
        self._layer(name, "BatchNorm", [x], x, "", mean, variance, np.ones(1))
        stated = "scale_param { bias_term: true }"
        return self._layer(f"{name}.scale", "Scale", [x], x, stated, gamma, beta)

    def relu(self, name, x):
        return self._layer(name, "ReLU", [x], x)

    def add(self, name, x, y):
        return self._layer(name, "Eltwise", [x, y], name)

    def max_pool(self, name, x):
        """Caffe rounds the size up, so this window lies one pixel from the others'."""
        stated = "pooling_param { pool: MAX kernel_size: 3 stride: 2 }"
        return self._layer(name, "Pooling", [x], name, stated)

    def head(self, x, weights, bias):
        stated = "pooling_param { pool: AVE global_pooling: true }"
        x = self._layer("global_pool", "Pooling", [x], "global_pool", stated)
        stated = f"inner_product_param {{ num_output: {len(bias)} }}"
        return self._layer("fc", "InnerProduct", [x], "fc", stated, weights, bias)

    def _layer(self, name, kind, bottoms, top, stated="", *blobs):
        reads = " ".join(f'bottom: "{x}"' for x in bottoms)
        self.lines.append(
            f'layer {{ name: "{name}" type: "{kind}" {reads} top: "{top}" {stated} }}'
        )
        self.blobs[name] = blobs
        return top
