"""A small classifier that leaves its input unnamed, as `keras.applications` do.

Keras therefore numbers it: `input_1` the first time a process builds the model, then `input_2`.
"""

import numpy as np
from tensorflow import keras


def build():
    image = keras.Input((16, 16, 3))
    features = keras.layers.Conv2D(4, 3, activation="relu")(image)
    scores = keras.layers.Dense(10)(keras.layers.Flatten()(features))
    model = keras.Model(image, scores)
    random = np.random.RandomState(0)
    model.set_weights([random.normal(0, 0.15, weight.shape) for weight in model.get_weights()])
    return model
