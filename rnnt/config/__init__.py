"""Gin configs: parsing, search paths, saving and the registry; and the flags that commands share."""
