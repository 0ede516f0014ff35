"""One training step, recorded with the lines of docs/guides/tensorflow-training.md.

It runs on TensorFlow 1.15 too: `python training_step.py` writes tf_reference here.
"""

import re
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

GUIDE = Path(__file__).resolve().parents[2] / "docs/guides/tensorflow-training.md"
SEEDED = np.random.RandomState(0)
IMAGES = SEEDED.randn(2, 4, 4, 2).astype("f4")
KERNEL = SEEDED.randn(3, 3, 2, 3).astype("f4")
DENSE = SEEDED.randn(48, 5).astype("f4") / 7
LABELS = np.array([1, 3], "i4")


def record(loss, train_op, feed, optimised=False):
    setup, step = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.DOTALL)
    if optimised:
        setup = re.sub(r"config\.graph_options.*\n", "", setup)
    exec(setup + step, {"loss": loss, "train_op": train_op, "feed": feed})


def run(dropout=False, optimised=False):
    with tf.Graph().as_default():
        images = tf.placeholder(tf.float32, IMAGES.shape, "input")
        labels = tf.placeholder(tf.int32, LABELS.shape, "labels")
        kernel, dense = tf.Variable(KERNEL, name="kernel"), tf.Variable(DENSE, name="dense")
        gamma, beta = (tf.Variable(np.full(3, v, "f4"), name=n) for n, v in (("g", 1), ("b", 0)))
        x = tf.nn.conv2d(images, kernel, [1, 1, 1, 1], "SAME", name="conv/Conv2D")
        x = tf.nn.relu(tf.nn.fused_batch_norm(x, gamma, beta, name="bn")[0], name="relu")
        x = tf.reshape(x, [2, 48], name="flat")
        if dropout:
            x = tf.nn.dropout(x, rate=0.5)
        logits = tf.matmul(x, dense, name="logits")
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        loss = tf.reduce_mean(losses, name="loss")
        train_op = tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss)
        record(loss, train_op, {images: IMAGES, labels: LABELS}, optimised)


if __name__ == "__main__":
    run()
