"""Reading a corpus in any known format, with one reader for each."""

from rnnt.data.sources.load import Source, load_corpus

__all__ = ["Source", "load_corpus"]
