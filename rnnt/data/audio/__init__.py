"""Decoding audio files to samples."""

from rnnt.data.audio.reading import read_audio, read_utterance

__all__ = ["read_audio", "read_utterance"]
