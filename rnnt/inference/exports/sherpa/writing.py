"""Writes and checks the files that sherpa-onnx loads."""

import logging
import os
from collections.abc import Sequence

import keras
import numpy as np
import onnx as onnx_library
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.features import LogMel
from rnnt.inference.exports import check, onnx
from rnnt.inference.exports.backends import Traced
from rnnt.inference.exports.folder import Settings
from rnnt.inference.exports.onnx_large import LargeWeights
from rnnt.inference.exports.sherpa.functions import OUTPUTS, SherpaFunctions
from rnnt.structs import Padded
from rnnt.system import files

_log = logging.getLogger(__name__)

_PROBE_FRAMES = ((3,), (190, 37), (613,))
_PROBE_STEPS = 6


def write(
    model: SherpaFunctions, functions: Traced, folder: str, quantize: bool, large: Sequence[keras.Variable]
) -> None:
    """Writes `encoder.onnx`, `decoder.onnx` and `joiner.onnx` into a local folder, from `model`'s traced functions."""
    weights = LargeWeights(large, folder)
    for name, function in functions.items():
        converted = onnx.convert(name, function, weights, quantize)
        converted.graph.output.sort(key=lambda output, name=name: OUTPUTS[name].index(output.name))
        if name == "encoder":
            onnx_library.helper.set_model_props(converted, model.metadata())
        files.write(os.path.join(folder, f"{name}.onnx"), converted.SerializeToString())
    if not model.features.is_exact:
        _log.warning(
            "sherpa-onnx's features are not quite this model's, so the encoder converts them, and some words will "
            "differ. `rnnt evaluate` on the export shows how many. With --gin_file=%s a model is trained on its own.",
            model.features.setting,
        )


def token_table(pieces: Sequence[str]) -> str:
    """Returns `tokens.txt`, in which the blank comes last. Raises a `UserError` if a piece cannot stand in it."""
    for piece in pieces[1:]:
        if piece.encode().split() != [piece.encode()] or piece == "<blk>":
            raise UserError(f"sherpa-onnx's tokens.txt cannot hold the token {piece!r}. Pass --format=onnx.")
    return "".join(f"{piece} {number}\n" for number, piece in enumerate([*pieces[1:], "<blk>"]))


def make_probes(functions: Traced, settings: Settings, vocabulary: int) -> list[check.Probe]:
    """Inputs for each function, in batches as sherpa-onnx makes them, and what the checkpoint gives for them."""
    probes, rng = check.Probes(functions), np.random.default_rng(0)
    _, _, *cache_specs = signature = functions["encoder"].input_signature
    audio = np.resize(check.speech(settings.sample_rate), 7 * settings.sample_rate)
    frontend = LogMel(settings.sample_rate, signature[0].shape[1], low_hz=0, mel_scale="slaney", floor=2**-22)
    features = frontend.extract(Padded(tf.constant(audio[None]), tf.constant([len(audio)]))).values.numpy()[0].T
    caches = _zeros(cache_specs, 2)
    for step, lengths in enumerate([[signature[0].shape[2]] * 2] * _PROBE_STEPS if caches else _PROBE_FRAMES):
        rows = [np.roll(features, -(step + 9 * row) * lengths[0], 1)[:, : lengths[0]] for row in range(len(lengths))]
        outputs = probes.add("encoder", features=np.stack(rows), lengths=np.array(lengths, np.int64), **caches)
        caches = {name: outputs[f"new_{name}"] for name in caches}
    frames = outputs["encoded"][0].T[..., None]
    for count in (1, 5):
        states = _zeros(functions["decoder"].input_signature[2:], count)
        for tokens in rng.integers(vocabulary, size=[3, count, 1], dtype=np.int32):
            outputs = probes.add("decoder", tokens=tokens, lengths=np.ones(count, np.int32), **states)
            probes.add("joiner", encoded=rng.choice(frames, count), predicted=outputs["predicted"])
            states["state"] = outputs["new_state"]
    return probes.all


def _zeros(specs: Sequence[tf.TensorSpec], rows: int) -> check.Arrays:
    return {spec.name: np.zeros([size or rows for size in spec.shape], spec.dtype.as_numpy_dtype) for spec in specs}
