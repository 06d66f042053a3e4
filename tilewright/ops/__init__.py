"""Each operator's definition, once: a function from `te` tensors to a `te` tensor.

The same function gives a result's shape, folds constants, and becomes part of a kernel.
"""
