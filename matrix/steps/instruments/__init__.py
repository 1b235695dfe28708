"""The instruments of `matrix explain`: profilers, and a recorder of models and their inputs.

They are installed into a stage's environment as `_matrix_instruments`, with the start-up hook of
`switches/`. So they support Python 3.6, and import their tools only inside functions.
"""
