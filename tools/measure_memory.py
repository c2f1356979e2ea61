"""Measures the peak memory of `rnnt prepare` on a two-hour recording, and of `rnnt evaluate` on a twelve-minute one.

The recordings repeat the demo's sample, in stereo at 48 kHz. They take 2 GB of temporary disk space.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile

import av
import numpy as np
import soundfile

from rnnt.data.audio import read_audio

RATE = 48000
SECONDS = 3  # Of the sample with a pause after it.
TEXT = "three one four one five nine "


def phrase() -> np.ndarray:
    """[frames, 2] float32."""
    samples = read_audio("rnnt://demo/sample.wav", RATE)
    return np.outer(np.pad(samples, (0, SECONDS * RATE - len(samples))), [0.9, 0.5]).astype(np.float32)


def write_wav(path: str, repeats: int) -> None:
    samples = (phrase() * 32767).astype(np.int16)
    with soundfile.SoundFile(path, "w", RATE, 2, "PCM_16") as sound:
        for _ in range(repeats):
            sound.write(samples)


def write_mp3(path: str, repeats: int) -> None:
    """Encodes the phrase once and repeats its frames, which is far quicker than encoding hours."""
    file = io.BytesIO()
    with av.open(file, "w", "mp3", container_options={"write_xing": "0", "id3v2_version": "0"}) as output:
        track = output.add_stream("libmp3lame", RATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray(phrase().reshape(1, -1), "flt", "stereo")
        frame.sample_rate = RATE
        output.mux([*track.encode(frame), *track.encode(None)])
    with open(path, "wb") as joined:
        joined.writelines([file.getvalue()] * repeats)


def write_corpus(folder: str, name: str, minutes: int, **fields: float) -> str:
    """Writes a recording and a manifest with one row for it, and returns the flag that names the manifest."""
    path, repeats = os.path.join(folder, name), minutes * 60 // SECONDS
    if not os.path.exists(path):
        (write_mp3 if name.endswith(".mp3") else write_wav)(path, repeats)
    with open(manifest := os.path.join(folder, "rows.jsonl"), "w") as file:
        json.dump({"audio_filepath": path, "text": TEXT * repeats, **fields}, file)
    return f"--data={manifest}"


def report(label: str, *arguments: str) -> None:
    """Runs a command in a process of its own, and prints the most memory that was resident."""
    with subprocess.Popen([sys.executable, "-m", "rnnt", *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{label} failed.")
    print(f"{label:<45}{usage.ru_maxrss * 1024 / 1e6:6.0f} MB", flush=True)  # Linux counts in KiB.


def main() -> None:
    flags = argparse.ArgumentParser(prog="python -m tools.measure_memory", description=__doc__)
    flags.add_argument("model_dir", help="the run to evaluate")
    model = f"--model_dir={flags.parse_args().model_dir}"
    with tempfile.TemporaryDirectory() as folder:
        report("evaluate, 12 minutes", "evaluate", model, write_corpus(folder, "short.wav", 12))
        report("prepare, 2 hours of WAV", "prepare", write_corpus(folder, "long.wav", 120))
        shards = [write_corpus(folder, "long.wav", 120, channel=0), f"--output={folder}/shards", "--shards=1"]
        report("prepare --shards, one channel of that", "prepare", *shards)
        report("prepare, 2 hours of MP3", "prepare", write_corpus(folder, "long.mp3", 120))


if __name__ == "__main__":
    main()
