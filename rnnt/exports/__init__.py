"""Models that run without this package: writing them, checking them, and loading them again."""
