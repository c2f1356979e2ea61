"""Small TensorFlow pieces that know nothing of speech."""
