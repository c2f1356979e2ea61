"""Counts what an update or a search would cost a GPU. It needs none.

python -m tools.gpu_counts update --corpus=LibriSpeech/train-clean-5 --gin_file=librispeech.gin
python -m tools.gpu_counts search --corpus=LibriSpeech/train-clean-5 --model_dir=runs/demo --beam=4
"""

import argparse
import os
import tempfile

from rnnt.data.audio import read_utterance
from rnnt.data.sources import load_corpus
from rnnt.system import process
from tools.gpu_counts import XLA_OPTION

_RATE = 16000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["update", "search"])
    parser.add_argument("--corpus", required=True, help="The batch is its shortest clips of at least --seconds.")
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=8.0)
    parser.add_argument("--gin_file", action="append", help="For an update; by default librispeech.gin.")
    parser.add_argument("--gin", action="append", default=[], metavar="BINDING", help="For an update.")
    parser.add_argument("--model_dir", default="runs/demo", help="For a search.")
    parser.add_argument("--beam", type=int, default=1, help="For a search; 1 is greedy.")
    parser.add_argument("--explain", type=int, default=0, metavar="N", help="Lists the N largest sources of each.")
    flags = parser.parse_args()

    process.set_defaults()
    os.environ.update(XLA_FLAGS=XLA_OPTION, CUDA_VISIBLE_DEVICES="", TF_ENABLE_ONEDNN_OPTS="0")
    import tensorflow as tf

    from tools.gpu_counts import cases

    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)

    corpus = load_corpus(flags.corpus)
    by_length = corpus.durations.argsort(kind="stable")
    clips = [corpus[int(i)] for i in by_length[corpus.durations[by_length] >= flags.seconds][: flags.clips]]
    if len(clips) < flags.clips:
        parser.error(f"{flags.corpus} has only {len(clips)} clips of at least {flags.seconds:g} s. Lower --seconds.")
    rows = [{"audio": read_utterance(clip, _RATE), "sample_rate": _RATE, "text": clip.text} for clip in clips]
    if flags.case == "update":
        whole = [f"BATCH_SECONDS={2 * sum(clip.duration for clip in clips)}", "BatchPlan.speeds=(1.0,)"]
        with tempfile.TemporaryDirectory() as folder:
            counts = cases.count_update(flags.gin_file or ["librispeech.gin"], whole + flags.gin, folder, rows)
    else:
        segment = 2 * clips[-1].duration
        counts = cases.count_search(
            flags.model_dir, [row["audio"] for row in rows], _RATE, beam=flags.beam, segment_seconds=segment
        )
    for name, counter in vars(counts).items():
        print(f"{name}: {counter.total()}")
        for source, times in counter.most_common(flags.explain):
            print(f"  {times:6}  {source}")


if __name__ == "__main__":
    main()
