"""From a trained model and audio to words."""

from rnnt.decoding.transcript import Transcript, Word
from rnnt.inference.exports.exporter import export
from rnnt.inference.formats import render
from rnnt.inference.recognizer import Recognizer
from rnnt.inference.streaming.stream import Stream
from rnnt.scoring.error_rates import Alternative

__all__ = ["Alternative", "Recognizer", "Stream", "Transcript", "Word", "export", "render"]
