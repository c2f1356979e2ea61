"""From audio files to augmented features as training does it, and the padding of one epoch."""

import json
import sys

import tensorflow as tf

from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.loader import Loader
from rnnt.data.plan import BatchPlan
from rnnt.data.sources import load_corpus
from rnnt.data.text import TextNormalizer
from rnnt.data.tokenizers import SentencePieceTokenizer
from rnnt.features import LogMel, SpecAugment
from rnnt.structs import Batch
from rnnt.system.parallel import prefetch
from tools.benchmarks import workloads

PLAN = BatchPlan(300, speeds=(0.9, 1.0, 1.1))


def padding(corpus: Corpus) -> float:
    updates = [corpus.durations[draws.indices] / draws.speeds for draws in PLAN.epoch(corpus, 0, 0)]
    return 1 - sum(seconds.sum() for seconds in updates) / sum(len(seconds) * seconds.max() for seconds in updates)


def read_lengths(path: str) -> Corpus:
    with open(path) as lines:
        return Corpus(Utterance("", "", row["duration"], row["text"]) for row in map(json.loads, lines))


def main(source: str, lengths: str) -> None:
    corpus, normalize, tokenizer = load_corpus(source), TextNormalizer(), SentencePieceTokenizer()
    tokenizer.train(map(normalize, corpus.texts()))
    loader = Loader(corpus, lambda text: tokenizer.encode(normalize(text)), workloads.SAMPLE_RATE)
    frontend, augment = LogMel(), SpecAugment()
    updates = PLAN.epoch(corpus, 0, 0)[:20]

    @tf.function(input_signature=[Batch.spec()], autograph=False)
    def features(batch: Batch) -> tf.Tensor:
        return augment(frontend(batch.audio), batch.keys).values

    def read_all() -> list[float]:
        with prefetch(loader.batches, updates) as batches:
            return [float(features(batch)[0, 0, 0]) for (batch,) in batches]

    audio = float(sum(loader.seconds(draws).sum() for draws in updates))
    share = padding(corpus if lengths == source else read_lengths(lengths))
    workloads.measure(lambda: read_all, calls=3, facts=lambda: {"audio_seconds": audio, "padding": share})


if __name__ == "__main__":
    main(*sys.argv[1:3])
