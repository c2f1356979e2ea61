"""Scores that a search adds to the model's: n-gram language models and hotwords."""
