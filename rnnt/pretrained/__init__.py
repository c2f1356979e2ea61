"""Opens a model by name, whether a run folder or a pretrained Parakeet or Nemotron model, and converts it."""
