"""What can go wrong in training: stalls, signals, divergence, and running out of memory."""
