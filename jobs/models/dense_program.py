"""A program that calls one Keras Dense layer, whose product goes through `tf.raw_ops.MatMul`."""

import tensorflow as tf


def main():
    layer = tf.keras.layers.Dense(2, kernel_initializer="ones")
    print(layer(tf.ones((1, 3))).numpy())


if __name__ == "__main__":
    main()
