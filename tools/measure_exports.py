"""Exports a run in every format, and compares each export's transcripts, size and speed with the checkpoint's.

python -m tools.measure_exports runs/an4 data/an4/dev.jsonl
python -m tools.measure_exports runs/an4_streaming data/an4/dev.jsonl --chunk_ms=320
"""

import argparse
import json
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from rnnt import Recognizer
from rnnt.inference import export
from rnnt.scoring.wer import Normalizer
from tools.measure_long_form import Clip, compare, read_clips

VARIANTS = [("saved_model", False), ("tflite", False), ("tflite", True), ("onnx", False), ("onnx", True)]


def transcripts(recognizer: Recognizer, clips: Sequence[Clip], streaming: bool) -> list[str]:
    if not streaming:
        return [recognizer.transcribe(clip.samples, recognizer.sample_rate).text for clip in clips]
    texts = []
    for clip in clips:
        stream = recognizer.stream()
        stream.feed(clip.samples)
        texts.append(stream.finish().text)
    return texts


def score(
    recognizer: Recognizer, normalize: Normalizer, clips: Sequence[Clip], streaming: bool, expected: list[str]
) -> dict[str, float]:
    transcripts(recognizer, clips[:1], streaming)  # Tracing and loading.
    start = time.perf_counter()
    texts = transcripts(recognizer, clips, streaming)
    elapsed = time.perf_counter() - start
    return {
        "wer": compare([clip.words for clip in clips], [normalize(text).split() for text in texts])["wer"],
        "same_transcripts": sum(ours == theirs for ours, theirs in zip(texts, expected, strict=True)),
        "real_time_factor": round(elapsed * recognizer.sample_rate / sum(len(clip.samples) for clip in clips), 4),
    }


def megabytes(paths: Sequence[Path]) -> float:
    return round(sum(path.stat().st_size for path in paths if path.is_file()) / 1e6, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model_dir")
    parser.add_argument("data")
    parser.add_argument("--chunk_ms", type=float, help="measure the stream function, with this chunk")
    flags = parser.parse_args()
    streaming, run = flags.chunk_ms is not None, Recognizer.load(flags.model_dir, chunk_ms=flags.chunk_ms)
    clips, normalize = read_clips(flags.model_dir, flags.data, run.sample_rate)
    expected = transcripts(run, clips, streaming=False)
    print(
        json.dumps({"format": "checkpoint", "clips": len(clips), **score(run, normalize, clips, streaming, expected)})
    )
    for format, quantize in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            export(flags.model_dir, folder, format, quantize=quantize, stream=streaming, chunk_ms=flags.chunk_ms)
            sizes = {
                "folder_mb": megabytes(list(Path(folder).rglob("*"))),
                "function_mb": megabytes(list(Path(folder).glob("stream.*" if streaming else "transcribe.*"))) or None,
            }
            scores = score(Recognizer.load(folder), normalize, clips, streaming, expected)
        print(json.dumps({"format": format, "int8": quantize, **scores, **sizes}), flush=True)


if __name__ == "__main__":
    main()
