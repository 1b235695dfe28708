"""What TensorFlow does to make `tf.raw_ops`: a new function from the `__code__` of another."""

import types


def double(number):
    return 2 * number


def main():
    twin = types.FunctionType(double.__code__, double.__globals__, "twin")
    print(twin(21))


if __name__ == "__main__":
    main()
