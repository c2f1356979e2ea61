"""`rnnt check`: the same work on the chosen devices and on one CPU, and how far the results differ."""
