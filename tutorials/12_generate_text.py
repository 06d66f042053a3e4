"""Generating text with a stateful module, which keeps its cache of keys and values between calls.

python tutorials/12_generate_text.py

The model is one head of attention whose weights are set by hand, so there is nothing to download.
It looks for the place in what it has read that is most like the last few letters, and predicts the
letter that came next. `benchmarks/deploy.py` runs DistilGPT2 in just the same way.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx

import tilewright as tw

# As exporters write it: the cache comes in as inputs, and goes out one row longer.
MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
recall (int64[1] token, float[8, 128] recent, float[seen, 1024] keys, float[seen, 128] values)
    => (float[1, 128] odds, float[8, 128] new_recent, float[N, 1024] new_keys, float[N, 128] new_values)
    <int64[1] second = {1}, int64[1] end = {8}>
{
    letter = Gather(alphabet, token)
    key = Flatten <axis = 0> (recent)
    new_keys = Concat <axis = 0> (keys, key)
    new_values = Concat <axis = 0> (values, letter)
    older = Slice(recent, second, end)
    new_recent = Concat <axis = 0> (older, letter)
    weighted = Mul(new_recent, emphasis)
    query = Flatten <axis = 0> (weighted)
    scores = Gemm <transB = 1> (query, new_keys)
    shares = Softmax(scores)
    odds = MatMul(shares, new_values)
}
"""  # noqa: E501
WEIGHTS = {
    "alphabet": np.eye(128, dtype="float32"),
    "emphasis": np.arange(1, 9, dtype="float32").reshape(8, 1) * 2,
}
TEXT = "A loop is split into tiles. Each tile fits in registers. The tuner measures what is left."


def read(model, text):
    """Feed each letter, and give the likeliest next one."""
    for letter in text:
        odds = model.run({"token": np.array([ord(letter)])})["odds"]
    return chr(odds.argmax())


def complete(model, text):
    text += read(model, text)
    while not text.endswith("."):
        text += read(model, text[-1])
    print(f"==> {text}")
    return text


def main(folder):
    source = onnx.parser.parse_model(MODEL)
    source.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in WEIGHTS.items())

    # Each pair of an input and an output becomes a global, and leaves the signature. The two that
    # grow start empty and are extended in place. `recent` starts as zeros, and is replaced.
    state = {"recent": "new_recent", "keys": "new_keys", "values": "new_values"}
    tw.compile(source, state=state).save(folder / "recall.twm")
    model = tw.load(folder / "recall.twm")
    print(tw.stored_ir(model).graph)

    # Read a long prompt once, and keep a copy of the state to come back to.
    read(model, TEXT)
    after_reading = model.state.read()
    assert after_reading["keys"].shape == (len(TEXT), 1024)
    assert complete(model, " Each tile") == " Each tile fits in registers."

    # Another instance shares the code and the weights, but has state of its own.
    other = model.instance()
    other.state.restore(after_reading)

    # A call that fails changes nothing.
    try:
        read(other, "\N{SNOWMAN}")
    except tw.Error as error:
        print(f"==> refused: {error}")
    assert complete(other, " The tuner") == " The tuner measures what is left."

    model.state.reset()
    assert len(model.state.read()["keys"]) == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
