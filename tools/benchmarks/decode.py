"""Search with Conformer-S on 32 utterances of 8 to 10 s, and one stream on one thread.

The time of a search depends on what the model emits, and random weights emit nothing like speech. So every layer runs
at full size, but a script of tokens is laid over the encoder's output, and the joiner's weights are set to read it.
"""

import json
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from rnnt.decoding import BeamSearch, GreedySearch
from rnnt.features import LogMel
from rnnt.models import AdditiveJoiner, ConformerEncoder, LstmPredictor, StreamingConformerEncoder, Transducer
from rnnt.structs import BLANK, Batch, Context, Padded, State
from tools.benchmarks.workloads import SAMPLE_RATE, VOCABULARY

BATCH, FRAMES, WIDTH = 32, 250, 144
TOKENS_PER_FRAME = 0.2  # Five a second, as in the loss case.
STREAM_CHUNK, STREAM_CHUNKS = 8, 100
_NOISE = 0.05  # What is left of the encoder's and the LSTM's own outputs.

_CODES = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (VOCABULARY, WIDTH))
_CODES[BLANK] = 0


class _ScriptedPredictor(LstmPredictor):
    """Its output is mostly the code of the last token."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__(vocabulary, units=320)
        self._codes = tf.constant(np.pad(_CODES, [(0, 0), (0, self.width - WIDTH)]))

    def call(self, tokens: tf.Tensor, state: State, context: Context) -> tuple[tf.Tensor, State]:
        outputs, state = super().call(tokens, state, context)
        return _NOISE * outputs + tf.gather(self._codes, tokens), state


def scripted_model(encoder: Callable[..., Any]) -> Transducer:
    """Its joiner favours the token whose code is in the frame, until that is the last token too."""
    keras.utils.set_random_seed(0)
    model = Transducer(
        VOCABULARY,
        frontend=LogMel,
        encoder=lambda input_width: encoder(input_width, width=WIDTH, blocks=16, heads=4, kernel_size=32),
        predictor=_ScriptedPredictor,
        joiner=lambda **sizes: AdditiveJoiner(**sizes, width=320),
    )
    joiner: Any = model.joiner
    joiner.from_encoder.kernel.assign(np.eye(WIDTH, 320))
    joiner.from_predictor.kernel.assign(-np.eye(320))
    joiner.to_logits.kernel.assign(np.eye(320, WIDTH) @ _CODES.T * 50 / WIDTH)
    joiner.to_logits.bias.assign(np.eye(VOCABULARY)[BLANK] * 16)  # A scripted token's logit is about 24.
    return model


def make_script(lengths: np.ndarray) -> np.ndarray:
    """[B, T] a token or the blank for each frame. Every frame is equally likely to hold a token."""
    rng, shape = np.random.default_rng(1), (len(lengths), lengths.max())
    spoken = (rng.random(shape) < TOKENS_PER_FRAME) & (np.arange(shape[1]) < lengths[:, None])
    return np.where(spoken, rng.integers(1, VOCABULARY, shape), BLANK)


def lay_over(encoded: Padded, script: tf.Tensor) -> Padded:
    return Padded(_NOISE * encoded.values + tf.gather(tf.constant(_CODES), script), encoded.lengths)


def frame_by_frame(model: Transducer, encoded: Padded, max_symbols: int = GreedySearch.max_symbols) -> tf.Tensor:
    """The usual batched greedy search, in the graph: [B, steps] tokens with blanks between them.

    It projects each frame and each history once, and runs the predictor only when some utterance has emitted.
    """
    joiner, frames = model.joiner, model.joiner.project_encoder(encoded.values)

    def predict(tokens: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        predicted, state = model.predictor(tokens[:, None], state, Context())
        return joiner.project_predictor(predicted[:, 0]), state

    def body(t: tf.Tensor, symbols: tf.Tensor, active: tf.Tensor, memory: State, found: tf.TensorArray) -> tuple:
        best = tf.argmax(joiner.log_probs(joiner(frames[:, t], memory[0])), -1, tf.int32)
        emits = active & tf.not_equal(best, BLANK)

        def advance() -> State:
            return tf.nest.map_structure(lambda a, b: tf.where(emits[:, None], a, b), predict(best, memory[1]), memory)

        memory = tf.cond(tf.reduce_any(emits), advance, lambda: memory)
        stay = tf.reduce_any(emits) & (symbols + 1 < max_symbols)
        t, found = tf.where(stay, t, t + 1), found.write(found.size(), tf.where(emits, best, BLANK))
        return t, tf.where(stay, symbols + 1, 0), tf.where(stay, emits, t < encoded.lengths), memory, found

    memory = predict(tf.zeros_like(encoded.lengths) + BLANK, model.predictor.initial_state(tf.shape(frames)[0]))
    start = 0, 0, encoded.lengths > 0, memory, tf.TensorArray(tf.int32, 0, dynamic_size=True)
    return tf.transpose(tf.while_loop(lambda t, *_: t < tf.shape(frames)[1], body, start)[-1].stack())


def time_in_turn(ways: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Seconds of each call. The ways take turns, so that a busy moment slows them all."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name, way in ways.items():
            began = time.perf_counter()
            np.asarray(way())
            seconds[name].append(time.perf_counter() - began)
    return seconds


def labels(tokens: Any) -> list[list[int]]:
    return [row[row != BLANK].tolist() for row in np.asarray(tokens)]


def check_rate(name: str, found: list[list[int]], script: np.ndarray) -> int:
    """Returns the number of tokens found, and ends the benchmark unless that is close to the script's."""
    count, scripted = sum(map(len, found)), np.count_nonzero(script)
    if abs(count - scripted) > 0.05 * scripted:
        sys.exit(f"{name} found {count} tokens, but the script has {scripted}")
    return count


def batch() -> dict[str, Any]:
    model, lengths = scripted_model(ConformerEncoder), np.linspace(0.8 * FRAMES, FRAMES, BATCH).astype(np.int32)
    script, frame_samples = make_script(lengths), model.chunk_samples(1)
    noise = np.random.default_rng(2).normal(0, 0.1, (BATCH, FRAMES * frame_samples))
    audio = Padded(tf.constant(noise, tf.float32), tf.constant(lengths * frame_samples))
    encode = tf.function(
        lambda audio: lay_over(model.encode(audio, Context()), script),
        input_signature=[Batch.spec().audio],
        autograph=False,
    )
    encoded, spec = encode(audio), Padded(tf.TensorSpec([None, None, WIDTH]), Batch.spec().keys)
    searches = {
        name: tf.function(search, input_signature=[spec], autograph=False)
        for name, search in {
            "frame_by_frame": lambda encoded: frame_by_frame(model, encoded),
            "greedy": lambda encoded: GreedySearch()(model, encoded).tokens,
            "beam_4": lambda encoded: BeamSearch(4)(model, encoded).tokens,
        }.items()
    }
    found = {name: labels(search(encoded)) for name, search in searches.items()}
    if found["greedy"] != found["frame_by_frame"]:
        sys.exit("label-looping disagrees with the frame-by-frame loop")
    counts = {name: check_rate(name, tokens, script) for name, tokens in found.items()}

    alone = time_in_turn({name: lambda name=name: searches[name](encoded) for name in searches}, 7)
    whole = time_in_turn({name: lambda name=name: searches[name](encode(audio)) for name in ("greedy", "beam_4")}, 3)
    return {
        "calls": whole["greedy"],
        "audio_seconds": float(lengths.sum() * model.frame_seconds),
        "tokens_per_frame": counts["greedy"] / int(lengths.sum()),
        **{f"{name}_search_seconds": np.median(seconds) for name, seconds in alone.items()},
        "label_looping_speedup": np.median(np.divide(alone["frame_by_frame"], alone["greedy"])),
        "beam_4_seconds": np.median(whole["beam_4"]),
        "beam_4_over_greedy": np.median(np.divide(whole["beam_4"], whole["greedy"])),
    }


def stream() -> dict[str, Any]:
    """From samples to tokens, a chunk at a time."""
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    model, search = scripted_model(StreamingConformerEncoder), GreedySearch()
    script, hop = make_script(np.array([STREAM_CHUNK * STREAM_CHUNKS])), model.chunk_samples(STREAM_CHUNK)
    windows = np.random.default_rng(2).normal(0, 0.1, (STREAM_CHUNKS, 1, hop + model.frontend.lookahead))

    @tf.function(autograph=False)
    def step(window: tf.Tensor, script: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        encoded, encoder_state = model.encode_chunk(Padded(window, tf.shape(window)[1:]), state[0])
        found, search_state = search.flush(search.advance(model, lay_over(encoded, script), state[1]))
        return found.tokens[:, 0], (encoder_state, search_state)

    state, seconds, tokens = (model.initial_state(1), search.initial_state(model, 1)), [], []
    for window, part in zip(windows.astype(np.float32), np.split(script, STREAM_CHUNKS, axis=1), strict=True):
        began = time.perf_counter()
        found, state = step(window, part, state)
        tokens += labels(found)
        seconds.append(time.perf_counter() - began)
    check_rate("the stream", tokens, script)
    return {
        "calls": seconds[1:],
        "chunk_ms": 1000 * hop / SAMPLE_RATE,
        "real_time_factor": np.mean(seconds[1:]) * SAMPLE_RATE / hop,
    }


if __name__ == "__main__":
    print(json.dumps({"batch": batch, "stream": stream}[sys.argv[1]]()))
