"""What `rnnt prepare` and the start of training check in a corpus, and print about it."""
