"""The interface of a hook, and the hooks that ship: logs, checkpoints, validation and stopping."""
