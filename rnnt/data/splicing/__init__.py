"""New training utterances, spliced from the words of a small corpus."""

from rnnt.data.splicing.splicer import Splicing

__all__ = ["Splicing"]
