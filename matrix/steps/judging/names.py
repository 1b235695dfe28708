"""The names on which the driver and the judging tasks agree. It imports no NumPy."""

NOISE = "_noise"
"""The subfolder of a judge's MATRIX_IN with the model's noise floor."""
NOISE_FILE = "noise.json"
ANSWER = "outputs: "
"""Begins the line of a judge's log that holds each output's figures, when they are asked for."""
WROTE = "outputs"
"""A judge's metric: how many outputs the stage wrote. It is absent without an `outputs.npz`."""
OPTIONAL = ("reference", "file", "function", "answer", "source", "is_due", "is_same_model")
"""The options of a judge that may be None."""
FIGURES = ("max_error", "max_relative_error", "share", "cosine", "top1")
METRICS = (*FIGURES, "rtol", "atol", "batches")
"""The metrics of a judge that count as the judged stage's own."""
