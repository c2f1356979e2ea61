"""An export as a recognizer's back end, run by its format's own runtime."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import tensorflow as tf

from rnnt.data.loader import pad
from rnnt.data.text import TextNormalizer
from rnnt.data.tokenizers import WORD_START
from rnnt.decoding import BeamSearch, GreedySearch, SearchOptions
from rnnt.decoding.backend import Chunker, ChunkLabels, ChunkSearch, Window, asks_for_window, sliding_chunker
from rnnt.decoding.decoder import CallHotwords, Decoder, Hypothesis, unbatch
from rnnt.decoding.hotwords import HotwordTables
from rnnt.errors import UserError
from rnnt.exports.folder import ExportFolder, Settings
from rnnt.exports.runtimes import Call, backend, import_for, unreadable
from rnnt.models import Joiner, Transducer
from rnnt.ops.graph import compile_step
from rnnt.structs import BLANK, Context, Padded, State
from rnnt.system import files
from rnnt.system.parallel import usable_cpus

Tensors = dict[str, tf.Tensor]


class ExportedModel:
    """Stands in for a `Transducer` in a traced search, and leaves the arithmetic to the export's own runtime.

    Args:
        function: From a function's name to the function.
        vocabulary: V.

    Attributes:
        width: J, of the frames that the export's encoder gives.
    """

    def __init__(self, function: Callable[[str], Call], settings: Settings, vocabulary: int) -> None:
        size = settings.predictor_state_size
        first = function("predictor")(token=np.zeros(1, np.int32), state=np.zeros([1, size], np.float32))
        self.width: int = first["predicted"].shape[1]
        durations = {"duration_log_probs": len(settings.durations)} if settings.durations else {}
        predict = _in_graph(function("predictor"), {"predicted": self.width, "new_state": size}, settings.format)
        join = _in_graph(function("joiner"), {"log_probs": vocabulary, **durations}, settings.format)
        self.predictor, self.joiner = _Predictor(predict, size), _Joiner(join, settings, vocabulary)


class _Predictor:
    def __init__(self, predict: Callable[..., Tensors], state_size: int) -> None:
        self._predict, self._state_size = predict, state_size

    def initial_state(self, batch_size: tf.Tensor | int) -> tf.Tensor:
        return tf.zeros([batch_size, self._state_size])

    def __call__(self, tokens: tf.Tensor, state: tf.Tensor, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
        outputs = self._predict(token=tokens[:, 0], state=state)
        return outputs["predicted"][:, None], outputs["new_state"]


class _Joiner:
    """The export has projected both inputs. Its logits are the log-probabilities of tokens, and then of durations."""

    def __init__(self, join: Callable[..., Tensors], settings: Settings, vocabulary: int) -> None:
        self._join, self.vocabulary = join, vocabulary
        self.durations, self.zero_duration_blank = tuple(settings.durations), settings.zero_duration_blank

    def project_encoder(self, encoded: tf.Tensor) -> tf.Tensor:
        return encoded

    def project_predictor(self, predicted: tf.Tensor) -> tf.Tensor:
        return predicted

    def __call__(self, frames: tf.Tensor, histories: tf.Tensor) -> tf.Tensor:
        """From [B, K, J] frames, and [B, K, J] or [B, 1, J] histories, to [B, K, logits]."""
        pairs = frames, tf.broadcast_to(histories, tf.shape(frames))
        encoded, predicted = (tf.reshape(x, [-1, frames.shape[2]]) for x in pairs)
        logits = tf.concat(list(self._join(encoded=encoded, predicted=predicted).values()), 1)
        return tf.reshape(logits, [-1, frames.shape[1], logits.shape[1]])

    def log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        return logits[..., : self.vocabulary]

    def duration_log_probs(self, logits: tf.Tensor) -> tf.Tensor:
        return logits[..., self.vocabulary :]


def _in_graph(call: Call, widths: Mapping[str, int], format: str) -> Callable[..., Tensors]:
    """Makes an op of a function with [N, ...] inputs, whose outputs are [N, width] for each of `widths`."""

    def ordered(**inputs: np.ndarray) -> list[np.ndarray]:
        outputs = call(**inputs)
        return [outputs[name] for name in widths]

    def op(**inputs: tf.Tensor) -> Tensors:
        if format == "saved_model":  # It joins the graph. Run from within an op, it could wait for that op's thread.
            outputs = ordered(**inputs)
        else:
            outputs = tf.numpy_function(
                lambda *arrays: ordered(**dict(zip(inputs, arrays, strict=True))),
                list(inputs.values()),
                [tf.float32] * len(widths),
            )
        rows = next(iter(inputs.values())).shape[0]
        return {name: tf.ensure_shape(x, [rows, widths[name]]) for name, x in zip(widths, outputs, strict=True)}

    return op


class ExportEngine:
    """An `Engine` that takes one clip at a time.

    Plain greedy search is built into the export. Any other runs here, on the export's encoder, predictor and joiner.
    """

    batch_seconds = 0.0

    def __init__(self, folder: ExportFolder, options: SearchOptions) -> None:
        self._path, self._settings = folder.path, folder.settings()
        is_chunked = self._settings.chunk_ms is not None or self._settings.stream is not None
        self._options, self.slides = options, asks_for_window(options, is_chunked)
        if not self.slides and options.chunk_ms not in (None, self._settings.chunk_ms):
            raise UserError(
                f"{self._path} is an export, with its chunk built in, so it cannot take --chunk_ms={options.chunk_ms}. "
                "Export the run with it, or leave it out."
            )
        self.tokenizer = folder.load_tokenizer(self._settings.tokenizer)
        self.sample_rate, self.frame_seconds = self._settings.sample_rate, self._settings.frame_seconds
        self._built_in = GreedySearch(self._settings.max_symbols)
        normalizer = TextNormalizer(case="keep", punctuation="keep")  # Hotwords match whatever those are.
        search = options.build(self._built_in, self.tokenizer, normalizer, cast(Joiner, self._settings))
        self.nbest = search.nbest if isinstance(search, BeamSearch) else None
        self.hotwords = CallHotwords(search, options, self.tokenizer, normalizer)
        streams = None not in (self._settings.chunk_ms, self._settings.stream)
        self.decodes_as_stream = self.slides or (streams and isinstance(search, GreedySearch))
        self._function = functools.cache(backend(self._settings.format).load(folder.path))
        self._function("transcribe" if self._is_built_in(self.hotwords.default) and not self.slides else "encoder")

    def segment_seconds(self) -> float:
        return self._settings.segment_seconds

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        if self._is_built_in(hotwords := hotwords or self.hotwords.default):
            return [[hypothesis_of(self._function("transcribe")(audio=clip))] for clip in clips]
        encoded = (self._function("encoder")(audio=clip)["encoded"] for clip in clips)
        return [
            unbatch(self._search_whole(Padded(x[None], np.array([len(x)], np.int32)), hotwords))[0] for x in encoded
        ]

    def chunker(self) -> Chunker:
        return self._chunker

    @functools.cached_property
    def _chunker(self) -> Chunker:
        if self.slides or (sizes := self._settings.stream) is None:
            encoder = self._function("encoder")
            return sliding_chunker(
                self, lambda clips: [encoder(audio=clip)["encoded"] for clip in clips], self._search, self._options
            )
        initial = np.zeros([1, sizes["state_size"]], np.float32)
        after, delay = sizes["window"] - sizes["advance"], sizes.get("delay", 0)
        if "chunk" not in sizes:
            return Chunker(sizes["advance"], after, initial, self._step_built_in, delay, None, self._check_built_in)

        def encode(windows: Sequence[Window]) -> list[tuple[np.ndarray, State]]:
            return [(x["encoded"][: x["valid_frames"][0]], x["new_state"]) for x in map(self._stream, windows)]

        return self._search.after(encode, initial, advance=sizes["advance"], after=after, delay=delay)

    def _step_built_in(self, windows: Sequence[Window]) -> list[tuple[ChunkLabels, State]]:
        """For an export whose `stream` does not say which of its frames are real, so that no other search can."""
        return [(ChunkLabels(hypothesis_of(outputs)), outputs["new_state"]) for outputs in map(self._stream, windows)]

    def _check_built_in(self, hotwords: HotwordTables) -> None:
        if not self._is_built_in(hotwords):
            raise UserError(
                f"{self._path} is from an earlier release, and streams only with plain greedy search. "
                "Export the run again, or leave out --beam, --nbest, --lm and --hotwords."
            )

    def _stream(self, window: Window) -> dict[str, np.ndarray]:
        assert self._settings.stream
        audio, length = pad([window.samples], np.float32, self._settings.stream["window"])
        return self._function("stream")(audio=audio[0], length=length, state=window.state)

    def _is_built_in(self, hotwords: HotwordTables) -> bool:
        return self.hotwords.search == self._built_in and not len(hotwords.advance)

    @functools.cached_property
    def _model(self) -> ExportedModel:
        return ExportedModel(self._function, self._settings, self.tokenizer.size)

    @functools.cached_property
    def _decoder(self) -> Decoder:
        return Decoder(cast(Transducer, self._model), self.hotwords.search, nbest=bool(self.nbest))

    @functools.cached_property
    def _search(self) -> ChunkSearch:
        return ChunkSearch(self._decoder, tf.TensorSpec([self._model.width]), self.tokenizer.size, compile_step)

    @functools.cached_property
    def _search_whole(self) -> Callable:
        encoded = Padded(tf.TensorSpec([1, None, self._model.width]), tf.TensorSpec([1], tf.int32))
        return compile_step(self._decoder.search_whole, encoded, HotwordTables.spec(self.tokenizer.size))


def hypothesis_of(outputs: Mapping[str, np.ndarray]) -> Hypothesis:
    """Reads the outputs of `transcribe` or `stream`. Without `durations` among them, each token lasts one frame."""
    is_label = outputs["tokens"] != BLANK
    parts = outputs["tokens"], outputs["frames"], outputs["log_probs"], outputs.get("durations", 0 * outputs["frames"])
    return Hypothesis(*(part[is_label].tolist() for part in parts))


_MARGIN_SECONDS = 0.05  # Covers the half window that a stream's last frame waits for.


def loading_call(path: str) -> str:
    """Returns the Python expression that loads the export in that folder."""
    folder = ExportFolder(path)
    kind, arguments = _loading(folder.path.rstrip("/"), folder.settings())
    lines = "".join(f"    {name}={value!r},\n" for name, value in arguments.items())
    return f"sherpa_onnx.{kind}.from_transducer(\n{lines})"


def _loading(folder: str, settings: Settings) -> tuple[str, dict[str, Any]]:
    arguments: dict[str, Any] = {name: f"{folder}/{name}.onnx" for name in ("encoder", "decoder", "joiner")}
    arguments |= {"tokens": f"{folder}/tokens.txt", "sample_rate": settings.sample_rate}
    if settings.stream:
        return "OnlineRecognizer", arguments
    return "OfflineRecognizer", arguments | {"model_type": "nemo_transducer"}


class SherpaEngine:
    """An `Engine` with sherpa-onnx's own features and greedy search, so that it gives what a user of those gets."""

    batch_seconds = 0.0
    decodes_as_stream = slides = False
    nbest: int | None = None

    def __init__(self, folder: ExportFolder, options: SearchOptions) -> None:
        self._path, self._settings = folder.path, folder.settings()
        usual = {"beam": 1, "chunk_ms": self._settings.chunk_ms}
        for name, value in dataclasses.asdict(options).items():
            if value not in (None, usual.get(name)):
                raise self._refusal(f"takes no --{name}")
        self.tokenizer = folder.load_tokenizer(self._settings.tokenizer)
        self.sample_rate, self.frame_seconds = self._settings.sample_rate, self._settings.frame_seconds
        self.hotwords = CallHotwords(GreedySearch(), options, self.tokenizer, str)
        self._ids = {piece: token for token, piece in enumerate(self.tokenizer.pieces)}
        library = import_for("sherpa_onnx", "sherpa_onnx")
        with files.local_copy(folder.path) as local:
            kind, arguments = _loading(local, self._settings)
            try:
                self._recognizer = getattr(library, kind).from_transducer(**arguments, num_threads=usable_cpus())
            except (AssertionError, RuntimeError, ValueError) as error:
                raise unreadable(folder.path, error) from error

    def segment_seconds(self) -> float:
        return self._settings.segment_seconds

    def decode(self, clips: Sequence[np.ndarray], hotwords: HotwordTables | None = None) -> list[list[Hypothesis]]:
        if hotwords is not None and len(hotwords.advance):
            raise self._refusal("takes no hotwords")
        return [[self._streamed(clip) if self._settings.stream else self._whole(clip)] for clip in clips]

    def chunker(self) -> Chunker:
        raise self._refusal("takes only whole recordings")

    def _whole(self, clip: np.ndarray) -> Hypothesis:
        stream = self._recognizer.create_stream()
        stream.accept_waveform(self.sample_rate, clip)
        self._recognizer.decode_stream(stream)
        return self._hypothesis(stream.result, stream.result.ys_log_probs, stream.result.durations)

    def _streamed(self, clip: np.ndarray) -> Hypothesis:
        """It decodes only whole chunks, so silence fills the last one up."""
        sizes, stream = cast(dict, self._settings.stream), self._recognizer.create_stream()
        tail = sizes["advance"] + sizes.get("delay", 0) + round(_MARGIN_SECONDS * self.sample_rate)
        stream.accept_waveform(self.sample_rate, np.pad(clip, (0, tail)))
        stream.input_finished()
        while self._recognizer.is_ready(stream):
            self._recognizer.decode_stream(stream)
        result = self._recognizer.get_result_all(stream)
        return self._hypothesis(result, result.ys_probs, [])

    def _hypothesis(self, result: Any, log_probs: list[float], durations: list[float]) -> Hypothesis:
        """It names tokens by their text, with a space for the start of a word."""
        tokens = [self._ids[text.replace(" ", WORD_START)] for text in result.tokens]
        frames, lengths = ([round(x / self.frame_seconds) for x in each] for each in (result.timestamps, durations))
        return Hypothesis(tokens, frames, log_probs, lengths or [0] * len(tokens))

    def _refusal(self, what: str) -> UserError:
        return UserError(
            f"{self._path} is an export for sherpa-onnx, which here {what}. Use that package's own interface, or the "
            "run, or an export with --format=onnx."
        )
