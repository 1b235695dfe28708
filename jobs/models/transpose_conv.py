"""A transposed convolution with seeded weights, and the fixed batch that an Edge TPU needs."""

import numpy as np
from tensorflow import keras


def build():
    image = keras.Input((8, 8, 3), batch_size=1, name="image")
    larger = keras.layers.Conv2DTranspose(4, 3, strides=2, padding="same")(image)
    model = keras.Model(image, larger)
    random = np.random.RandomState(0)
    model.set_weights([random.normal(0, 0.3, weight.shape) for weight in model.get_weights()])
    return model
