"""Transcripts as the rows of a manifest, for training on."""

import math
import os
from collections.abc import Iterator

from rnnt.data.corpus import Utterance
from rnnt.data.writer import manifest_line
from rnnt.decoding.transcript import join_words
from rnnt.inference.transcribing import Recognition, Segment
from rnnt.system import files


def manifest_lines(source: Utterance, recognition: Recognition, model: str) -> Iterator[str]:
    """Yields a JSON line for a short recording, or one for each segment of a long one that has words.

    Args:
        source: Where the audio is. Its id, offset, channel, speaker and extras are kept; its text is replaced.
        recognition: Of that audio.
        model: The name of the model that recognised it.
    """
    path = source.audio_filepath
    source = source._replace(audio_filepath=path if files.is_remote(path) else os.path.abspath(path))
    if recognition.is_long:
        for number, segment in enumerate(segment for segment in recognition.segments if segment.words):
            offset, duration = round((source.offset or 0) + segment.start, 3), round(segment.end - segment.start, 3)
            yield _line(
                source._replace(id=f"{source.id}-{number:04}", offset=offset, duration=duration), [segment], model
            )
    elif recognition.seconds:
        yield _line(
            source._replace(duration=source.duration or round(recognition.seconds, 4)), recognition.segments, model
        )


def _line(row: Utterance, segments: list[Segment], model: str) -> str:
    words = [word for segment in segments for word in segment.words]
    confidences = [word.confidence for word in words]
    mean = math.prod(confidence ** (1 / len(words)) for confidence in confidences) if words else 0.0
    labels = {"confidence": round(mean, 4), "word_confidences": confidences, "labelled_by": "model", "model": model}
    text = join_words(words)
    return manifest_line(row._replace(text=text, extras={**row.extras, **labels})).decode()
