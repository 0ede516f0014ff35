"""A small CNN with BatchNorm, ReLU and MaxPool: as a TensorFlow training step, and in Caffe."""

import numpy as np

from opdiff.formats import caffemodel

PROTOTXT = """
layer { name: "data" type: "Input" top: "data" input_param { shape { dim: [1, 3, 24, 24] } } }
layer { name: "conv1" type: "Convolution" bottom: "data" top: "conv1"
        convolution_param { num_output: 16 kernel_size: 3 pad: 1 bias_term: false } }
layer { name: "bn1" type: "BatchNorm" bottom: "conv1" top: "conv1" }
layer { name: "scale1" type: "Scale" bottom: "conv1" top: "conv1" scale_param { bias_term: true } }
layer { name: "relu1" type: "ReLU" bottom: "conv1" top: "conv1" }
layer { name: "pool1" type: "Pooling" bottom: "conv1" top: "pool1"
        pooling_param { pool: MAX kernel_size: 3 stride: 2 } }
layer { name: "norm1" type: "LRN" bottom: "pool1" top: "norm1" lrn_param { alpha: 0.1 } }
layer { name: "res/conv2" type: "Convolution" bottom: "norm1" top: "conv2"
        convolution_param { num_output: 16 kernel_h: 1 kernel_w: 3 pad_h: 0 pad_w: 2 group: 2
                            dilation: 2 } }
layer { name: "res/prelu" type: "PReLU" bottom: "conv2" top: "conv2" }
layer { name: "sum" type: "Eltwise" bottom: "conv2" bottom: "norm1" top: "sum" }
layer { name: "relu2" type: "ReLU" bottom: "sum" top: "sum" relu_param { negative_slope: 0.1 } }
layer { name: "pool2" type: "Pooling" bottom: "sum" top: "pool2"
        pooling_param { pool: AVE kernel_size: 3 stride: 3 } }
layer { name: "fc" type: "InnerProduct" bottom: "pool2" top: "fc"
        inner_product_param { num_output: 40 } }
layer { name: "drop" type: "Dropout" bottom: "fc" top: "fc" }
layer { name: "prob" type: "Softmax" bottom: "fc" top: "prob" }
"""


def write_caffe(folder):
    """deploy.prototxt, net.caffemodel and input.npy."""
    rng = np.random.default_rng(0)

    def normal(spread, *shape, mean=0):
        return rng.normal(mean, spread, shape).astype("f4")

    count = np.float32([999.98])  # trained statistics are sums, far past float16's range
    layers = {
        "conv1": [normal(2, 16, 3, 3, 3)],
        "bn1": [normal(1, 16) * count, normal(10, 16, mean=100) * count, count],
        "scale1": [normal(0.1, 16, mean=1), normal(0.1, 16)],
        "res/conv2": [normal(0.2, 16, 8, 1, 3), normal(0.1, 16)],
        "res/prelu": [normal(0.05, 16, mean=0.25)],
        "fc": [normal(0.05, 40, 256), normal(0.1, 40)],
    }
    (folder / "deploy.prototxt").write_text(PROTOTXT)
    (folder / "net.caffemodel").write_bytes(caffemodel.encode(layers))
    np.save(folder / "input.npy", normal(1, 1, 3, 24, 24))


def record_step(dropout=False, seed=0):
    """Writes tf_reference in the current folder."""
    import tensorflow.compat.v1 as tf

    from tests.capture.training_step import record

    rng = np.random.default_rng(seed)

    def variable(name, spread, *shape, mean=0):
        return tf.Variable(rng.normal(mean, spread, shape).astype("f4"), name=name)

    with tf.Graph().as_default():
        x = images = tf.placeholder(tf.float32, (4, 12, 12, 3), "input")
        labels = tf.placeholder(tf.int32, (4,), "labels")
        for name, wide, wider in (("block1", 3, 8), ("block2", 8, 16)):
            with tf.name_scope(name):
                x = tf.nn.conv2d(x, variable("kernel", 0.2, 3, 3, wide, wider), 1, "SAME")
                gamma, beta = variable("gamma", 0.1, wider, mean=1), variable("beta", 0.1, wider)
                x = tf.nn.relu(tf.nn.fused_batch_norm(x, gamma, beta)[0])
                x = tf.nn.max_pool(x, 2, 2, "VALID")
        x = tf.reshape(x, [4, 144])
        if dropout:
            x = tf.nn.dropout(x, rate=0.5)
        logits = tf.nn.bias_add(x @ variable("dense", 0.1, 144, 10), variable("bias", 0.1, 10))
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        loss = tf.reduce_mean(losses, name="loss")
        train_op = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
        record(loss, train_op, {images: rng.normal(size=(4, 12, 12, 3)), labels: [1, 3, 5, 7]})
