"""Opening whatever a user names as a model."""
