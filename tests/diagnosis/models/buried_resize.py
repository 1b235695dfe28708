"""A Keras model whose frozen graph has over 400 operations in branching blocks, and one resize."""

from tensorflow import keras

layers = keras.layers


def build():
    x = image = layers.Input((8, 8, 3), batch_size=1, name="secret_image")
    for number in range(50):
        name = f"secret_block{number}"
        left = layers.Conv2D(3, 1, activation="relu", name=f"{name}_left")(x)
        right = layers.Conv2D(3, 3, padding="same", activation="tanh", name=f"{name}_right")(x)
        x = layers.Add(name=f"{name}_sum")([x, layers.Multiply(name=name)([left, right])])
        if number == 29:
            x = layers.UpSampling2D(name=f"{name}_larger")(x)
    return keras.Model(image, x)
