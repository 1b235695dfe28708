"""The stages of `matrix reduce`. Like the steps, they run inside environments as old as Python 3.6.

`look` lists what earlier stages wrote. Each format's module can `outline` a model, `cut` it,
`resize` or `anonymize` it, and `present` the finished files under the name that the failing stage
reads.
"""
