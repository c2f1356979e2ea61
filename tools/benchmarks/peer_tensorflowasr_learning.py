"""TensorFlowASR learns a corpus for a fixed time, with a Conformer of the size that `scratch.gin` chooses.

The settings are those of its `examples/models/transducer/conformer/small.yml.j2`: Adam, 32 utterances an update,
SpecAugment and dropout. The warm-up takes a tenth of the run and ends at the published peak rate. It gets characters as
tokens, decoded audio and batches of like lengths, and neither start-up nor tracing counts towards its time.
"""

import itertools
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from tensorflow_asr import schemas
from tensorflow_asr.models.transducer.conformer import Conformer

from tools.benchmarks.workloads import memory_mb

WIDTH, BLOCKS, CHANNELS, PREDICTOR_WIDTH = 96, 4, 32, 64
BATCH_SIZE = 32
WARMUP = 0.1
PEAK_RATE = 2.0 * (WIDTH * 10_000) ** -0.5


def build_model(vocabulary: int) -> Conformer:
    masks = {
        "time_masking": {"prob": 1.0, "num_masks": 10, "mask_factor": -1, "p_upperbound": 0.05, "mask_value": 0},
        "freq_masking": {"prob": 1.0, "num_masks": 1, "mask_factor": 27, "mask_value": 0},
    }
    stage = {"filters": CHANNELS, "kernels": 3, "strides": 2, "paddings": "causal", "norms": "batch"}
    subsampling = {name: [value, value] for name, value in (stage | {"activations": "swish"}).items()}
    model = Conformer(
        blank=0,
        vocab_size=vocabulary,
        speech_config={"nfft": 512, "augmentation_config": {"feature_augment": masks}},
        encoder_subsampling={
            "class_name": "tensorflow_asr.models.layers.subsampling>Conv2dSubsampling",
            "config": subsampling,
        },
        encoder_dmodel=WIDTH,
        encoder_num_blocks=BLOCKS,
        encoder_head_size=WIDTH // 4,
        encoder_mhsam_use_attention_bias=True,
        encoder_kernel_size=32,
        prediction_embed_dim=PREDICTOR_WIDTH,
        prediction_rnn_units=PREDICTOR_WIDTH,
        joint_dim=WIDTH,
    )
    model.make(batch_size=BATCH_SIZE)
    model.compile(keras.optimizers.Adam(0.0, beta_1=0.9, beta_2=0.98, epsilon=1e-9, weight_decay=1e-6))
    model.optimizer.build(model.trainable_weights)
    return model


def padded(rows: Sequence[np.ndarray], multiple: int) -> tuple[tf.Tensor, tf.Tensor]:
    lengths = np.array([len(row) for row in rows], np.int32)
    width = -(-lengths.max() // multiple) * multiple
    return tf.constant(np.stack([np.pad(row, (0, width - len(row))) for row in rows])), tf.constant(lengths)


def batches(clips: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> Iterator[schemas.TrainData]:
    rng = np.random.default_rng(0)
    while True:
        order = np.argsort([len(clip) * rng.uniform(0.95, 1.05) for clip in clips])
        for rows in rng.permutation(order[: len(order) // BATCH_SIZE * BATCH_SIZE].reshape(-1, BATCH_SIZE)):
            tokens, counts = padded([labels[row] for row in rows], 1)
            audio = padded([clips[row] for row in rows], 4000)
            inputs = schemas.TrainInput(*audio, tf.pad(tokens, [[0, 0], [1, 0]]), counts + 1)
            yield schemas.TrainData(inputs, schemas.TrainLabel(tokens, counts))


def train(model: Conformer, data: Iterator[schemas.TrainData], seconds: float) -> list[float]:
    """Returns the mean loss so far, after each update."""
    first = next(data)
    signature = tf.nest.map_structure(lambda x: tf.TensorSpec([BATCH_SIZE, None][: x.shape.rank], x.dtype), first)
    step = tf.function(model.train_step, input_signature=[signature])
    step(first)
    began = time.perf_counter()
    losses = []
    while (progress := (time.perf_counter() - began) / seconds / WARMUP + 1e-9) < 1 / WARMUP:
        model.optimizer.learning_rate = PEAK_RATE * min(progress, progress**-0.5)
        losses.append(float(step(next(data))["loss"]))
    return losses


def transcribe(model: Conformer, clips: Sequence[np.ndarray]) -> list[list[int]]:
    @tf.function(input_signature=[tf.TensorSpec([BATCH_SIZE, None]), tf.TensorSpec([BATCH_SIZE], tf.int32)])
    def recognize(audio: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
        blanks = tf.zeros([BATCH_SIZE, 1], tf.int32)
        states = model.get_initial_encoder_states(BATCH_SIZE), model.get_initial_decoder_states(BATCH_SIZE)
        return model.recognize(schemas.PredictInput(audio, lengths, blanks, *states)).tokens

    found = []
    for start in range(0, len(clips), BATCH_SIZE):
        batch = list(itertools.islice(itertools.cycle(clips[start : start + BATCH_SIZE]), BATCH_SIZE))
        found += [row[row > 0].tolist() for row in recognize(*padded(batch, 4000)).numpy()]
    return found[: len(clips)]


def main(folder: str, minutes: str, *_: str) -> None:
    """Reads what `learning.prepare` wrote into `folder`, and writes `transcripts.json` there."""
    texts = json.loads(Path(folder, "texts.json").read_text())
    alphabet = ["", *sorted(set("".join(texts)))]
    labels = [np.array([alphabet.index(character) for character in text], np.int32) for text in texts]
    clips = {split: list(np.load(Path(folder, f"{split}.npz")).values()) for split in ("train", "dev")}
    model = build_model(len(alphabet))
    losses = train(model, batches(clips["train"], labels), 60 * float(minutes))
    transcripts = ["".join(alphabet[token] for token in row) for row in transcribe(model, clips["dev"])]
    Path(folder, "transcripts.json").write_text(json.dumps(transcripts))
    parameters = sum(weight.numpy().size for weight in model.trainable_weights)
    facts = {"updates": len(losses), "mean_loss": losses[-1], "parameters": parameters, "peak_mb": memory_mb("VmHWM")}
    print(json.dumps({"calls": [60 * float(minutes)], **facts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
