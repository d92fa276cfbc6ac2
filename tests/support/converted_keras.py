"""Keras models that take a mean over time with stock code, which only `convert` makes right."""

import keras


@keras.saving.register_keras_serializable("tests")
class MeanModel(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.masking, self.conv = keras.layers.Masking(), _doubling()

    def call(self, x):
        return keras.ops.mean(self.conv(self.masking(x)), 1)


@keras.saving.register_keras_serializable("tests")
class Mean(keras.layers.Layer):
    def call(self, x):
        return keras.ops.mean(x, 1)


def _doubling():
    return keras.layers.Conv1D(1, 1, kernel_initializer=keras.initializers.Constant(2))


def functional():
    x = keras.Input((None, 1))
    return keras.Model(x, keras.ops.mean(_doubling()(keras.layers.Masking()(x)), 1))


def sequential():
    return keras.Sequential([keras.Input((None, 1)), keras.layers.Masking(), _doubling(), Mean()])


BUILDERS = {"functional": functional, "sequential": sequential, "subclassed": MeanModel}
