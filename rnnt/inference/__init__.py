"""From a trained model and audio to words."""

from rnnt.decoding.transcript import Transcript, Word
from rnnt.exports.exporter import export
from rnnt.inference.formats import render
from rnnt.inference.recognizer import Recognizer
from rnnt.inference.stream import Stream
from rnnt.scoring.wer import Alternative

__all__ = ["Alternative", "Recognizer", "Stream", "Transcript", "Word", "export", "render"]
