"""Layers that encoders, predictors and joiners share."""
