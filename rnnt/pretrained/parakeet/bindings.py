"""The gin config that builds a model of the family from our own components."""

from collections.abc import Sequence
from typing import Any

from rnnt.pretrained.parakeet.architecture import CTC, STREAMING, TDT, Architecture

_BATCH_SECONDS = 60.0  # Already wide enough for the matrix products, at half the usual memory.


def config_text(architecture: Architecture, pieces: Sequence[str]) -> str:
    """Returns a whole config, which training can start from too.

    Args:
        architecture: The model's settings. A CTC model gets a predictor and a joiner that have yet to be trained.
        pieces: Its vocabulary, which shows whether it writes capitals and punctuation.
    """
    bindings = _frontend(architecture) | _encoder(architecture) | {"ModelRecipe.batch_seconds": _BATCH_SECONDS}
    bindings["Transducer.predictor"] = "@LstmPredictor"
    if architecture.kind != CTC:
        bindings |= _text(pieces) | _decoder(architecture)
    includes = ["base.gin", "losses/tdt.gin" if architecture.kind == TDT else "losses/exact.gin"]
    lines = [f"include '{name}'" for name in includes] + [f"{key} = {_gin(value)}" for key, value in bindings.items()]
    return "\n".join(lines) + "\n"


def _frontend(architecture: Architecture) -> dict[str, Any]:
    features = architecture.features
    settings = {
        "bins": features["feature_size"],
        "window_ms": 1000 * features["win_length"] / features["sampling_rate"],
        "hop_ms": 1000 * features["hop_length"] / features["sampling_rate"],
        "preemphasis": features["preemphasis"] or 0.0,
        "low_hz": 0.0,
        "floor": 2.0**-24,
        "mel_scale": "slaney",
        "centered": True,
    }
    if architecture.kind == STREAMING:
        settings["delay_frames"] = architecture.encoder["subsampling_factor"] - 1
    else:
        settings |= {"normalization": "utterance", "utterance_variance": True}
    return {"SAMPLE_RATE": features["sampling_rate"], **_of("LogMel", settings)}


def _encoder(architecture: Architecture) -> dict[str, Any]:
    encoder, streams = architecture.encoder, architecture.kind == STREAMING
    settings = {
        "width": encoder["hidden_size"],
        "blocks": encoder["num_hidden_layers"],
        "heads": encoder["num_attention_heads"],
        "kernel_size": encoder["conv_kernel_size"],
        "expansion": encoder["intermediate_size"] // encoder["hidden_size"],
        "convolution_norm": "layer" if streams else "batch",
        "biases": architecture.biases,
        "depthwise_bias": encoder["convolution_bias"],
        "subsampling": "@DepthwiseSubsampling",
    }
    if streams:
        settings |= {
            "history": encoder["sliding_window"] - 1,
            "training_chunks": architecture.chunks,
            "default_chunk": architecture.chunks[0],
            "always_chunked": True,
        }
    subsampling = {
        "stride": encoder["subsampling_factor"],
        "channels": encoder["subsampling_conv_channels"],
        "causal" if streams else "masked": True,
    }
    name = "StreamingConformerEncoder" if streams else "ConformerEncoder"
    return {"Transducer.encoder": f"@{name}", **_of(name, settings), **_of("DepthwiseSubsampling", subsampling)}


def _decoder(architecture: Architecture) -> dict[str, Any]:
    model = architecture.model
    bindings = {
        "LstmPredictor.units": model["decoder_hidden_size"],
        "LstmPredictor.layers": model["num_decoder_layers"],
        "JOINT_WIDTH": model["decoder_hidden_size"],
        "GreedySearch.max_symbols": model["max_symbols_per_step"],
    }
    if architecture.kind != TDT:
        return bindings | {"AdditiveJoiner.activation": model["hidden_act"]}
    joiner = {"activation": model["hidden_act"], "durations": tuple(model["durations"]), "zero_duration_blank": True}
    return bindings | _of("TdtJoiner", joiner)


def _text(pieces: Sequence[str]) -> dict[str, Any]:
    letters = "".join(piece for piece in pieces if not (piece.startswith("<") and piece.endswith(">")))
    return {
        "ModelRecipe.tokenizer": "@HuggingFaceTokenizer()",
        "TextNormalizer.case": "lower" if letters.islower() else "upper" if letters.isupper() else "keep",
        "TextNormalizer.punctuation": "keep" if "." in letters else "remove",
    }


def _of(component: str, settings: dict[str, Any]) -> dict[str, Any]:
    return {f"{component}.{name}": value for name, value in settings.items()}


def _gin(value: Any) -> str:
    return value if isinstance(value, str) and value.startswith("@") else repr(value)
