"""Scoring a model on a corpus, during training or apart from it."""
