"""The `Hook` interface and the built-in hooks: logs, checkpoints, validation, stopping, final report."""
