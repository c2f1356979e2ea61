"""From a trained model and audio to words."""

from rnnt.decoding.scoring import Alternative
from rnnt.inference.exports.exporter import export
from rnnt.inference.formats import render
from rnnt.inference.recognizer import Recognizer
from rnnt.inference.stream import Stream
from rnnt.inference.transcript import Transcript, Word

__all__ = ["Alternative", "Recognizer", "Stream", "Transcript", "Word", "export", "render"]
