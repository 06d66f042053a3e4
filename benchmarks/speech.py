"""Two published text-to-speech models, with a sentence for them to say."""

import json
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import tilewright as tw

SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_GENERATOR = "/decoder/decoder/generator"
PHASES = f"{_GENERATOR}/m_source/l_sin_gen/Resize_1_output_0"
SOURCE = f"{_GENERATOR}/Concat_3_output_0"


def _json(repository, file):
    return json.loads(Path(hf_hub_download(repository, file)).read_text())


def piper():
    """The model and its inputs. Both noise scales are zero."""
    repository, file = PIPER
    numbers = _json(repository, f"{file}.json")["phoneme_id_map"]
    ids = [number for sign in "_".join(f"^{SENTENCE}$") for number in numbers[sign]]
    inputs = {
        "input": np.array([ids]),
        "input_lengths": np.array([len(ids)]),
        "scales": np.array([0, 1, 0], "float32"),
    }
    return Path(hf_hub_download(repository, file)), inputs


def kokoro():
    """The model and its inputs, with a seeded vector for a voice."""
    numbers = _json(KOKORO, "tokenizer.json")["model"]["vocab"]
    inputs = {
        "input_ids": np.array([[0, *(numbers[sign] for sign in SENTENCE), 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype("float32"),
        "speed": np.ones(1, "float32"),
    }
    return Path(hf_hub_download(KOKORO, "onnx/model.onnx")), inputs


def around_source(path, inputs):
    """Kokoro's largest relative difference from ONNX Runtime, before its source and after it.

    The source is sines of phases up to 20,000, and then the angles of their spectrum, many of which
    are those of rounding errors. No two runtimes agree on it. So this compares the phases that go
    in, and the waveform that comes of ONNX Runtime's source.
    """
    import onnxruntime

    model = onnx.load(path)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (PHASES, SOURCE))
    *theirs, source = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    kind = onnx.TensorProto.FLOAT
    model.graph.input.append(
        onnx.helper.make_tensor_value_info(SOURCE, kind, [1, source.shape[1], "frames"])
    )
    model.graph.node.remove(next(node for node in model.graph.node if SOURCE in node.output))
    model.graph.output.pop()
    ours = tw.compile(model).run(inputs | {SOURCE: source}).values()
    return max(np.abs(a - b).max() / np.abs(b).max() for a, b in zip(ours, theirs, strict=True))
