"""The transducer, its submodules, and their interfaces."""

from rnnt.models.base import Encoder, Joiner, Predictor, StreamingEncoder
from rnnt.models.encoders import (
    ConformerEncoder,
    ContextNetEncoder,
    ConvSubsampling,
    DepthwiseSubsampling,
    LstmEncoder,
    StreamingConformerEncoder,
)
from rnnt.models.encoders.subsampling import stack_frames
from rnnt.models.joiners import AdditiveJoiner, HatJoiner, TdtJoiner
from rnnt.models.layers import LayerNorm, Linear, dropout
from rnnt.models.predictors import LstmPredictor, StatelessPredictor
from rnnt.models.transducer import Transducer

__all__ = [
    "AdditiveJoiner",
    "ConformerEncoder",
    "ContextNetEncoder",
    "ConvSubsampling",
    "DepthwiseSubsampling",
    "Encoder",
    "HatJoiner",
    "Joiner",
    "LayerNorm",
    "Linear",
    "LstmEncoder",
    "LstmPredictor",
    "Predictor",
    "StatelessPredictor",
    "StreamingConformerEncoder",
    "StreamingEncoder",
    "TdtJoiner",
    "Transducer",
    "dropout",
    "stack_frames",
]
