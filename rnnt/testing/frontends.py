"""The contract of a front end."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from rnnt.errors import UserError
from rnnt.features.base import Frontend
from rnnt.module import building, named_weights
from rnnt.structs import Padded
from rnnt.testing.harness import checking, require, require_close

_FRAMES = 24


def check_frontend(make: Callable[[], Frontend]) -> None:
    """Checks a front end: lengths, padding, batch mates, silence, normalisation, streaming, precision and weights.

    Args:
        make: Builds it without arguments, such as the class itself or a `functools.partial` of it.

    Raises:
        AssertionError: With the part of the contract that does not hold.
    """
    with checking("it can be built, and traced with unknown shapes"):
        frontend = make()
        signature = Padded(tf.TensorSpec([None, None]), tf.TensorSpec([None], tf.int32))
        extract = tf.function(frontend.__call__, autograph=False).get_concrete_function(signature)
    audio = _example(frontend.hop)
    with checking("it gives a frame of its width for each hop"):
        features = extract(audio)
        hops = (audio.lengths.numpy() + frontend.delay) / frontend.hop
        require(np.all(np.abs(features.lengths.numpy() - hops) < 1), f"{hops} hops give {features.lengths} frames")
        require(features.values.shape[1] >= max(features.lengths), "a length exceeds the frames")
        require_close(features.values.shape[2:], [frontend.width], 0)
    with checking("silence gives finite features"):
        require(np.isfinite(extract(Padded(0 * audio.values, audio.lengths)).zeroed()).all(), "some are not")
    with checking("padding and batch mates change no valid frame"):
        together = extract(_with_nan_padding(audio)).zeroed()
        for row, length in enumerate(audio.lengths.numpy()):
            alone = extract(Padded(audio.values[row : row + 1, :length], tf.constant([length])))
            require_close(alone.lengths[0], features.lengths[row], 0)
            require_close(together[row, : alone.lengths[0]], alone.values[0, : alone.lengths[0]])
    with checking("the statistics of `unscaled` standardise its features"):
        _check_statistics(frontend, extract, audio)
    _check_streaming(frontend, extract(audio), audio)
    for precision in ("float32", "mixed_float16", "mixed_bfloat16"):
        with checking(f"its weights restore it, and its features are float32, in {precision}"):
            with building(precision, seed=1):
                other = make()
            for name, weight in named_weights(frontend).items():
                named_weights(other)[name].assign(weight)
            restored = other(audio)
            require(restored.values.dtype == tf.float32, f"they are {restored.values.dtype.name}")
            require_close(restored.zeroed(), extract(audio).zeroed())


def _example(hop: int) -> Padded:
    """Noise that ends on a hop, on either side of one, and before the first."""
    lengths = [_FRAMES * hop, _FRAMES * hop - 1, 12 * hop + 1, 9 * hop + hop // 2, hop, 1, 0]
    samples = np.random.default_rng(0).normal(0, 0.1, (len(lengths), (_FRAMES + 2) * hop))
    return Padded(tf.constant(samples, tf.float32), tf.constant(lengths))


def _with_nan_padding(audio: Padded) -> Padded:
    return Padded(tf.where(audio.mask(), audio.values, np.nan), audio.lengths)


def _check_statistics(frontend: Frontend, extract: Callable[[Padded], Padded], audio: Padded) -> None:
    unscaled = frontend.unscaled(audio)
    if frontend.normalization == "utterance":
        require(np.abs(np.sum(unscaled.zeroed(), axis=1)).max() < 1e-2, "an utterance keeps a mean")
    mean, variance = np.linspace(-2, 2, frontend.width), np.linspace(0.5, 3, frontend.width)
    frontend.set_statistics(mean, variance)
    expected = Padded(tf.constant((unscaled.values.numpy() - mean) / variance**0.5), unscaled.lengths)
    require_close(extract(audio).zeroed(), expected.zeroed())


def _check_streaming(frontend: Frontend, whole: Padded, audio: Padded) -> None:
    try:
        frontend.check_streams()
    except UserError:
        return
    with checking("only global normalisation streams"):
        require(frontend.normalization == "global", "check_streams raises no UserError")
    for chunk in (1, 5):
        with checking(f"steps over chunks of {chunk} give what the whole audio gives"):
            streamed = _stream(frontend, audio, chunk)
            require_close(streamed.lengths, whole.lengths, 0)
            longest = max(whole.lengths)
            require_close(streamed.zeroed()[:, :longest], whole.zeroed()[:, :longest])


def _stream(frontend: Frontend, audio: Padded, chunk: int) -> Padded:
    advance, end = chunk * frontend.hop, audio.values.shape[1] + frontend.delay
    window, batch_size = advance + frontend.lookahead, audio.values.shape[0]
    samples = _with_nan_padding(Padded(tf.pad(audio.values, [[0, 0], [0, frontend.delay + window]]), audio.lengths))
    state, step, parts = frontend.initial_state(batch_size), tf.function(frontend.step, autograph=False), []
    for start in range(0, end, advance):
        lengths = tf.clip_by_value(audio.lengths - start, 0, window)
        features, state = step(Padded(samples.values[:, start : start + window], lengths), state)
        parts.append(features)
    require(step.experimental_get_tracing_count() == 1, "the state changes its shape")
    require(all(part.shape[0] == batch_size for part in tf.nest.flatten(state)), "the state is not batch-first")
    return Padded(tf.concat([part.values for part in parts], axis=1), sum(part.lengths for part in parts))
