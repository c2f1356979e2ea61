"""What a run stores: its folder, its checkpoints, its lock, and the rules for resuming it."""
