"""Bounds on input. Each lies above what real corpora hold, and turns a wrong or damaged file into a quick refusal."""

MAX_LINE_CHARACTERS = 16_000_000  # A Lhotse cut of a whole meeting, with word alignments, is a few million.
MAX_JSON_ARRAY_CHARACTERS = 256_000_000  # An array is held in memory whole; JSON Lines is streamed.
MAX_JSON_DEPTH = 64
MAX_GZIP_RATIO = 300  # Manifests shrink 5 to 50 times.
FREE_GZIP_CHARACTERS = 8_000_000  # The ratio applies past this much decompressed text.

MAX_CLIP_SECONDS = 12 * 3600
MAX_CLIP_SAMPLES = 1 << 32  # Over all channels.
MAX_CHANNELS = 64
MIN_SAMPLE_RATE = 1_000
MAX_SAMPLE_RATE = 768_000

MAX_CHARACTERS_PER_SECOND = 50  # Fast speech is about 25.
FREE_CHARACTERS = 40  # The rate applies past this many characters.

DURATION_TOLERANCE = 0.15
"""Seconds by which a row may disagree with its audio: manifests round, and MP3 headers count the codec's padding."""
