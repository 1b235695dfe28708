"""An image doubled in size, which TensorFlow does with ResizeNearestNeighbor."""

from tensorflow import keras


def build():
    return keras.Sequential(
        [
            keras.layers.InputLayer((4, 4, 3), batch_size=1, name="image"),
            keras.layers.UpSampling2D(),
        ]
    )
