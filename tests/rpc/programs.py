"""Kernels with one signature that work, or go wrong in each way."""

_HEAD = "@T.prim_func\ndef main(x: T.Buffer((8,)), y: T.Buffer((8,))):\n    for i in range(8):\n"
DOUBLE = _HEAD + "        y[i] = x[i] * 2.0\n"
TRIPLE = _HEAD + "        y[i] = x[i] * 3.0\n"
SEGFAULT = DOUBLE + "    T.evaluate(T.call_extern('int32', 'raise', T.int32(11)))\n"
HANG = DOUBLE + "    T.evaluate(T.call_extern('int32', 'sleep', T.int32(1000)))\n"
