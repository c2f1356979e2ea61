"""What the commands share, and the work of those that have no other home."""
