"""Writes small corpora in every format, with no help from the code under test."""

import csv
import gzip
import json
from typing import NamedTuple

import numpy as np
import soundfile

from rnnt.data.sources.load import scan_corpus

RATE = 16000


class Clip(NamedTuple):
    id: str
    text: str
    frames: int

    @property
    def duration(self):
        return self.frames / RATE

    @property
    def pcm(self):
        return noise(self.frames, seed=self.frames)


def noise(frames, channels=None, seed=0):
    return np.random.default_rng(seed).integers(-9000, 9000, (frames, channels) if channels else frames, np.int16)


def write_audio(path, samples=None, rate=RATE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, noise(RATE) if samples is None else samples, rate, **options)
    return path


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = "".join(f"{line}\n" for line in lines).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def write_jsonl(path, rows):
    return write_lines(path, [json.dumps(row, ensure_ascii=False) for row in rows])


def write_csv(path, rows, encoding="utf-8", **dialect):
    with open(path, "w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def faults(source, **options):
    """The last part of the origin, and the kind, of each bad row."""
    return [(problem.origin.rpartition("/")[2], problem.kind) for problem in scan_corpus(source, **options)[1]]


def _audio(folder, clips, extension="wav"):
    for clip in clips:
        write_audio(folder / f"{clip.id}.{extension}", clip.pcm)


def _nemo_rows(clips):
    return [{"audio_filepath": f"wav/{c.id}.wav", "duration": c.duration, "text": c.text} for c in clips]


def nemo(root, clips):
    _audio(root / "wav", clips)
    return write_jsonl(root / "manifest.json", _nemo_rows(clips))


def json_array(root, clips):
    _audio(root / "wav", clips)
    return write_lines(root / "manifest.json", [json.dumps(_nemo_rows(clips), indent=2)])


def tensorflow_asr(root, clips, header=("PATH\tDURATION\tTRANSCRIPT",)):
    _audio(root, clips)
    return write_lines(root / "t.tsv", [*header, *(f"{root}/{c.id}.wav\t{c.duration}\t{c.text}" for c in clips)])


def tensorflow_asr_without_header(root, clips):
    return tensorflow_asr(root, clips, header=())


def common_voice(root, clips):
    _audio(root / "clips", clips)
    rows = (f"abc\t{c.id}.wav\t12ef\t{c.text}\t2\t" for c in clips)
    return write_lines(root / "train.tsv", ["client_id\tpath\tsentence_id\tsentence\tup_votes\tsegment", *rows])


def librispeech(root, clips):
    _audio(root / "7" / "8", clips, "flac")
    write_lines(root / "CHAPTERS.TXT", ["; not a transcript"])
    write_lines(root / "7" / "8" / "notes.txt", ["not a transcript"])
    write_lines(root / "7" / "8" / "7-8.trans.txt", [f"{c.id} {c.text}" for c in clips])
    return root


def mls(root, clips):
    _audio(root / "audio" / "7" / "8", clips, "flac")
    write_lines(root / "segments.txt", [f"{c.id}\thttp://example.invalid/book.mp3\t0\t1" for c in clips])
    write_lines(root / "transcripts.txt", [f"{c.id}\t{c.text}" for c in clips])
    return root


def kaldi(root, clips):
    _audio(root / "wav", clips)
    write_lines(root / "data" / "train" / "wav.scp", [f"{c.id} wav/{c.id}.wav" for c in reversed(clips)])
    return write_lines(root / "data" / "train" / "text", [f"{c.id} {c.text}" for c in clips]).parent


def _recording(clip):
    source = {"type": "file", "channels": [0], "source": f"{clip.id}.wav"}
    return {"id": f"r{clip.id}", "sources": [source], "sampling_rate": RATE, "duration": clip.duration}


def _supervision(clip):
    return {"id": clip.id, "recording_id": f"r{clip.id}", "start": 0, "duration": clip.duration, "text": clip.text}


def lhotse_cuts(root, clips):
    _audio(root, clips)
    cut = {"id": "cut", "start": 0, "channel": 0, "type": "MonoCut"}
    rows = [
        cut | {"duration": c.duration, "recording": _recording(c), "supervisions": [_supervision(c)]} for c in clips
    ]
    return write_jsonl(root / "cuts.jsonl.gz", rows)


def lhotse_pair(root, clips):
    _audio(root, clips)
    write_jsonl(root / "recordings.jsonl.gz", map(_recording, reversed(clips)))
    write_jsonl(root / "supervisions.jsonl.gz", map(_supervision, clips))
    return root


def audiofolder_csv(root, clips):
    _audio(root / "data", clips)
    write_csv(root / "metadata.csv", [("file_name", "transcription"), *((f"data/{c.id}.wav", c.text) for c in clips)])
    return root


def audiofolder_jsonl(root, clips):
    _audio(root, clips)
    write_jsonl(root / "metadata.jsonl", [{"file_name": f"{c.id}.wav", "sentence": c.text} for c in clips])
    return root


def ljspeech(root, clips):
    _audio(root / "wavs", clips)
    write_lines(root / "metadata.csv", [f"{c.id}|raw|{c.text}" for c in clips])
    return root


def ljspeech_two_columns(root, clips):
    _audio(root / "wavs", clips)
    return write_lines(root / "metadata.csv", [f"{c.id}|{c.text}" for c in clips])


def plain_folder(root, clips):
    for index, clip in enumerate(clips):
        write_audio(root / "a" / f"{clip.id}.{'WAV' if index % 2 else 'wav'}", clip.pcm)
        write_lines(root / "a" / f"{clip.id}.{'lab' if index % 3 else 'TXT'}", [clip.text])
    write_lines(root / "a" / f"._{clips[0].id}.wav", ["what macOS leaves behind"])
    return root


def spreadsheet(root, clips):
    _audio(root / "wav", clips)
    rows = [(c.text, str(c.duration).replace(".", ","), f"wav\\{c.id}.wav") for c in clips]
    head = [("Recordings, May", "", ""), (), ("TEXT", "Duration (s)", "File Name")]
    return write_csv(root / "sheet.csv", [*head, *rows, ("", "", "")], "utf-16", delimiter=";")


FORMATS = [
    nemo,
    json_array,
    tensorflow_asr,
    tensorflow_asr_without_header,
    common_voice,
    librispeech,
    mls,
    kaldi,
    lhotse_cuts,
    lhotse_pair,
    audiofolder_csv,
    audiofolder_jsonl,
    ljspeech,
    ljspeech_two_columns,
    plain_folder,
    spreadsheet,
]

TEXTS = [
    '"Stop, she said',
    "NA",
    "007",
    "null",
    'the end"',
    "Ça va; l'été?",
    "Привет, мир",
    "नमस्ते दुनिया",
    "你好，世界",
    "back\\slash # and   spaces",
]


def make_clips(texts=TEXTS):
    return [Clip(f"7_8_{index:03d}", text, 8000 + 801 * index) for index, text in enumerate(texts)]
