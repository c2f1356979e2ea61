"""NVIDIA's FastConformer family as `transformers` stores it: Parakeet TDT, RNN-T and CTC, and streaming Nemotron."""
