"""Decoding audio files to samples."""

from rnnt.data.audio.read import read_audio, read_utterance

__all__ = ["read_audio", "read_utterance"]
