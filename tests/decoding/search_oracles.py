"""Plain Python counterparts of the searches and scorers, and the tiny models that they are compared on."""

import collections
import functools
import itertools
import math

import keras
import numpy as np
import tensorflow as tf

from rnnt.data.tokenizers import CharacterTokenizer
from rnnt.features import LogMel
from rnnt.models import AdditiveJoiner, ConformerEncoder, HatJoiner, StatelessPredictor, Transducer
from rnnt.structs import Context, Padded

WIDTH = 8


def tiny_model(vocabulary, joiner=AdditiveJoiner, predictor=StatelessPredictor, blank_bias=0.5):
    keras.utils.set_random_seed(1)
    model = Transducer(
        vocabulary,
        frontend=lambda: LogMel(bins=10),
        encoder=lambda input_width: ConformerEncoder(input_width, width=WIDTH, blocks=1, heads=2),
        predictor=lambda vocabulary: predictor(vocabulary, WIDTH, 2),
        joiner=lambda **sizes: joiner(**sizes, width=WIDTH),
    )
    output = model.joiner.to_logits
    output.kernel.assign(2 * output.kernel)
    output.bias.assign(tf.one_hot(0, output.bias.shape[0]) * blank_bias)
    return model


def random_frames(lengths, seed=0):
    """With NaN in the padding."""
    values = np.random.default_rng(seed).standard_normal((len(lengths), max(lengths), WIDTH), np.float32)
    values[np.arange(max(lengths)) >= np.array(lengths)[:, None]] = np.nan
    return Padded(tf.constant(values), tf.constant(lengths))


def characters(text):
    tokenizer = CharacterTokenizer()
    tokenizer.train([text])
    return tokenizer


def all_texts(tokens, longest):
    return [text for length in range(longest + 1) for text in itertools.product(tokens, repeat=length)]


@functools.cache
def _logits_after(model):
    @tf.function(input_signature=[tf.TensorSpec([None, WIDTH]), tf.TensorSpec([1, None], tf.int32)], autograph=False)
    def logits(frames, text):
        predicted = model.predict(Padded(text, tf.shape(text)[1:]), Context())
        return model.joiner(model.joiner.project_encoder(frames), model.joiner.project_predictor(predicted[:, -1]))

    return logits


class Lattice:
    """One utterance's log-probabilities, from the predictor's pass over whole texts, as in training."""

    def __init__(self, model, encoded, row):
        self.length = int(encoded.lengths[row])
        self._model, self._frames = model, encoded.values[row, : self.length]
        self.after = functools.cache(self._after)

    def _after(self, text):
        """[T, V] for the cells that follow `text`."""
        model = self._model
        logits = _logits_after(model)(self._frames, np.array([text], np.int32)).numpy().astype(float)
        if not isinstance(model.joiner, HatJoiner):
            return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        blank, labels = logits[:, :1], logits[:, 1:]
        labels = labels - np.logaddexp.reduce(labels, axis=1, keepdims=True)
        return np.hstack([-np.logaddexp(0, -blank), labels - np.logaddexp(0, blank)])

    def log_probability(self, text):
        """Sums over the alignments, one by one."""
        paths = []
        for frames in itertools.combinations_with_replacement(range(self.length), len(text)):
            labels = sum(self.after(text[:u])[t, text[u]] for u, t in enumerate(frames))
            blanks = sum(self.after(text[: sum(f <= t for f in frames)])[t, 0] for t in range(self.length))
            paths.append(labels + blanks)
        return np.logaddexp.reduce(paths)

    def beam_search(self, size, max_symbols):
        """The best (text, score) pairs, by a search that tries every arc and merges in a dict."""
        beam, on_frame, finished = {((), 0): 0.0}, {((), 0): 0}, {}
        while any(t < self.length for _, t in beam):
            arrivals = collections.defaultdict(list)
            for (text, t), score in beam.items():
                if t == self.length:
                    arrivals[text, t].append((score, 0))
                    continue
                blank, *labels = self.after(text)[t]
                arrivals[text, t + 1].append((score + blank, 0))
                for token, log_prob in enumerate(labels if on_frame[text, t] < max_symbols else [], 1):
                    arrivals[(*text, token), t].append((score + log_prob, on_frame[text, t] + 1))
            sums = {place: np.logaddexp.reduce([score for score, _ in ways]) for place, ways in arrivals.items()}
            beam, on_frame = dict(best(sums, size)), {place: max(ways)[1] for place, ways in arrivals.items()}
            finished |= {text: score for (text, t), score in beam.items() if t == self.length}
        return best(finished, size)


class TdtLattice(Lattice):
    """A path ends with whichever token reaches or passes the last frame."""

    def _after(self, text):
        """[T, V + durations]"""
        logits = _logits_after(self._model)(self._frames, np.array([text], np.int32)).numpy().astype(float)
        parts = np.split(logits, [self._model.joiner.vocabulary], axis=1)
        return np.hstack([part - np.logaddexp.reduce(part, axis=1, keepdims=True) for part in parts])

    def arcs(self, text, t):
        """The token, the next frame and the log-probability of each."""
        tokens, durations = np.split(self.after(text)[t], [self._model.joiner.vocabulary])
        for token, (duration, cost) in itertools.product(
            range(len(tokens)), zip(self._model.joiner.durations, durations, strict=True)
        ):
            if token or duration:
                yield token, min(t + duration, self.length), tokens[token] + cost

    def log_probability(self, text):
        def paths(u, t):
            if t == self.length:
                return [0.0] if u == len(text) else []
            arcs = [arc for arc in self.arcs(text[:u], t) if arc[0] in (0, *text[u : u + 1])]
            return [cost + rest for token, to, cost in arcs for rest in paths(u + bool(token), to)]

        return np.logaddexp.reduce(paths(0, 0))

    def beam_search(self, size, max_symbols):
        """Only the nodes with the fewest frames plus labels move. One past the last frame stands for the end."""
        beam, on_frame, finished = {((), 0): 0.0}, {((), 0): 0}, {}
        while running := [len(text) + t for text, t in beam if t <= self.length]:
            arrivals = collections.defaultdict(list)
            for (text, t), score in beam.items():
                if t > self.length or len(text) + t > min(running):
                    arrivals[text, t].append((score, on_frame[text, t]))
                    continue
                for token, to, cost in self.arcs(text, t) if t < self.length else [(0, t + 1, 0.0)]:
                    if not token or on_frame[text, t] < max_symbols:
                        longer = (*text, token) if token else text
                        arrivals[longer, to].append((score + cost, on_frame[text, t] + 1 if to == t else 0))
            sums = {place: np.logaddexp.reduce([score for score, _ in ways]) for place, ways in arrivals.items()}
            beam, on_frame = dict(best(sums, size)), {place: max(ways)[1] for place, ways in arrivals.items()}
            finished |= {text: score for (text, t), score in beam.items() if t > self.length}
        return best(finished, size)


def best(scores, count):
    return sorted(scores.items(), key=lambda item: -item[1])[:count]


def backed_off(table, context, word):
    """The log10 probability of `word`, by the definition of the ARPA format."""
    if (*context, word) in table:
        return table[(*context, word)][0]
    return table.get(context, (0, 0))[1] + backed_off(table, context[1:], word)


def sentence_log_probability(table, words):
    words = ("<s>", *(word if (word,) in table else "<unk>" for word in words), "</s>")
    return math.log(10) * sum(backed_off(table, words[:i], words[i]) for i in range(1, len(words)))


def running_scores(scorer, tokens):
    """A scorer's total after each token, and after the end."""
    state, scores = tf.constant([scorer.start]), []
    for token in (*tokens, 0):
        score, after = scorer.expand(state)
        state = after[:, token]
        scores.append(score.numpy()[0, token])
    return np.cumsum(scores)
