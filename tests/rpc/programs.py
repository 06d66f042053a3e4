"""Kernels with one signature that work, or go wrong in each way."""

_HEAD = "@T.prim_func\ndef main(x: T.Buffer((8,)), y: T.Buffer((8,))):\n    for i in range(8):\n"
DOUBLE = _HEAD + "        y[i] = x[i] * 2.0\n"
TRIPLE = _HEAD + "        y[i] = x[i] * 3.0\n"
SEGFAULT = DOUBLE + "    T.evaluate(T.call_extern('int32', 'raise', T.int32(11)))\n"
HANG = DOUBLE + "    T.evaluate(T.call_extern('int32', 'sleep', T.int32(1000)))\n"
_BLOCK = "T.call_extern('int64', 'malloc', T.int64(16 << 20))"
_LOOP = DOUBLE + "    for j in range(100000):\n        T.evaluate({})\n"
GLUTTON = _LOOP.format(f"T.call_extern('int64', 'memset', {_BLOCK}, T.int32(1), T.int64(16 << 20))")
LEAK = _LOOP.format(_BLOCK)  # it works, but leaves its process no memory
NAP = DOUBLE + "    T.evaluate(T.call_extern('int32', 'usleep', T.int32(300000)))\n"
