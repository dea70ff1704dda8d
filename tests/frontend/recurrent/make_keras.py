"""Writes the Keras files beside this script. It needs tensorflow and tf2onnx; the tests do not.

tf2onnx writes an LSTM as the operator, and a GRU or a masked layer as a Loop.
"""

from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx
from keras import layers


def save(name, *stack):
    model = keras.Sequential([keras.Input((6, 3)), *stack])
    tf2onnx.convert.from_function(
        tf.function(lambda x: {"y": model(x)}),
        [tf.TensorSpec((None, 6, 3), tf.float32, name="x")],
        opset=15,
        output_path=str(Path(__file__).with_name(f"keras_{name}.onnx")),
    )


keras.utils.set_random_seed(0)
save("stack", layers.LSTM(4, return_sequences=True), layers.Bidirectional(layers.GRU(3)))
save("masked", layers.Masking(), layers.LSTM(4), layers.Dense(2))
