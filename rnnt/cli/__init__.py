"""What the commands share: flags, transcript input and output, and the device check."""
