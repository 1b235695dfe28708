"""A small image classifier with seeded weights."""

import numpy as np
from tensorflow import keras


def build():
    model = keras.Sequential(
        [
            keras.layers.InputLayer((16, 16, 3), name="image"),
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(8, 3, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    # From NumPy, because Keras's own initialisers give other numbers from release to release.
    random = np.random.RandomState(0)
    model.set_weights([random.normal(0, 0.15, weight.shape) for weight in model.get_weights()])
    return model
