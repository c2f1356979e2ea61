"""Gin configs: parsing, search paths, validation and the registry of components."""
