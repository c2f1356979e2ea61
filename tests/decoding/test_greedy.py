import keras
import numpy as np
import pytest
import tensorflow as tf

from rnnt.decoding import GreedySearch, HotwordScorer
from rnnt.decoding.decoder import unbatch
from rnnt.decoding.search import search_offline
from rnnt.models import AdditiveJoiner, LstmPredictor, StatelessPredictor, TdtJoiner
from rnnt.structs import Context, Padded
from tests.decoding import search_oracles as oracles
from tests.models.test_components import small_model

LENGTHS = [11, 0, 1, 7]


def frame_by_frame(model, frames, max_symbols):
    """The textbook loop on one utterance: (token, frame, log-probability) of each label."""
    found = []
    predicted, state = model.predictor(tf.constant([[0]]), model.predictor.initial_state(1), Context())
    for t, frame in enumerate(model.joiner.project_encoder(frames)):
        for _ in range(max_symbols):
            log_probs = tf.nn.log_softmax(model.joiner(frame[None], model.joiner.project_predictor(predicted[0])))[0]
            if not (token := int(np.argmax(log_probs))):
                break
            found.append((token, t, float(log_probs[token])))
            predicted, state = model.predictor(tf.constant([[token]]), state, Context())
    return found


@pytest.mark.parametrize(
    ("predictor", "blank_bias", "lookahead", "jit"),
    [
        (LstmPredictor, 0.8, 4, False),
        (LstmPredictor, 0.8, 4, True),
        (StatelessPredictor, 0.8, 1, False),
        (StatelessPredictor, -99, 4, False),
        (StatelessPredictor, 99, 4, False),
    ],
)
def test_label_looping_in_a_batch_equals_the_textbook_loop(predictor, blank_bias, lookahead, jit):
    keras.utils.set_random_seed(1)
    model, values = small_model(predictor), tf.random.stateless_normal([4, 11, 8], [0, 0])
    model.joiner.to_logits.bias.assign([blank_bias, 0, 0, 0, 0, 0])
    encoded = Padded(tf.where(tf.sequence_mask(LENGTHS)[..., None], values, np.nan), tf.constant(LENGTHS))
    found = tf.function(lambda x: GreedySearch(3, lookahead)(model, x), jit_compile=jit, autograph=False)(encoded)
    for row, length in enumerate(LENGTHS):
        ours = np.stack([part[row, : found.lengths[row]] for part in (found.tokens, found.frames, found.log_probs)], 1)
        np.testing.assert_allclose(ours, np.reshape(frame_by_frame(model, values[row, :length], 3), (-1, 3)), atol=1e-5)
    assert int(found.lengths[0]) in {-99: [33], 99: [0]}.get(blank_bias, range(2, 33))


def test_a_scorer_chooses_among_the_labels_and_has_no_say_in_the_blank():
    tokenizer, encoded = oracles.characters("ab"), oracles.random_frames([20, 9])
    model, scorer = oracles.tiny_model(tokenizer.size), HotwordScorer(["ab", "b a"], tokenizer, str, 1.5)
    plain, boosted = (unbatch(search_offline(GreedySearch(2, 3, each), model, encoded)) for each in ([], [scorer]))
    for row, (found,) in enumerate(boosted):
        lattice, text, expected = oracles.Lattice(model, encoded, row), (), []
        bonuses, states = scorer.expand(tf.constant([scorer.start]))
        for t in np.repeat(range(lattice.length), 2):
            if (log_probs := lattice.after(text)[t]).argmax():
                text += (token := 1 + int(np.argmax((log_probs + bonuses.numpy()[0])[1:])),)
                bonuses, states = scorer.expand(states[:, token])
                expected.append((token, t, log_probs[token]))
        np.testing.assert_allclose(np.transpose(found[:3]), expected, atol=1e-5)
    assert plain[0][0].tokens != boosted[0][0].tokens


def skipping_frames(model, frames, max_symbols):
    """The TDT paper's loop on one utterance: (token, frame, duration) of each label."""
    found, t = [], 0
    predicted, state = model.predictor(tf.constant([[0]]), model.predictor.initial_state(1), Context())
    while t < len(frames):
        joiner = model.joiner
        logits = joiner(joiner.project_encoder(frames[t : t + 1]), joiner.project_predictor(predicted[0]))[0].numpy()
        if token := int(np.argmax(logits[:6])):
            found.append((token, t, int(np.argmax(logits[6:]))))
            predicted, state = model.predictor(tf.constant([[token]]), state, Context())
            t += int(np.argmax(logits[6:])) or sum(frame == t for _, frame, _ in found) == max_symbols
        elif joiner.zero_duration_blank:
            t += max(int(np.argmax(logits[6:])), 1)
        else:
            t += 1 + int(np.argmax(logits[7:]))
    return found


def talkative_model(joiner):
    keras.utils.set_random_seed(1)
    model = small_model(LstmPredictor, joiner=joiner)
    model.joiner.to_logits.bias.assign(0.4 * tf.one_hot(0, model.joiner.to_logits.bias.shape[0]))
    return model


@pytest.mark.parametrize("zero_duration_blank", [False, True])
def test_tdt_search_equals_the_papers_loop(zero_duration_blank):
    model, values = talkative_model(TdtJoiner), tf.random.stateless_normal([4, 40, 8], [0, 0])
    model.joiner.to_logits.bias.assign_add(tf.one_hot(6, 11))  # Duration 0 is often the likeliest.
    model.joiner.zero_duration_blank = not zero_duration_blank
    by_the_other_rule = skipping_frames(model, values[0], 2)
    model.joiner.zero_duration_blank = zero_duration_blank
    assert skipping_frames(model, values[0], 2) != by_the_other_rule
    results = search_offline(GreedySearch(2), model, Padded(values, tf.constant([40, 0, 1, 23])))
    for row, length in enumerate([40, 0, 1, 23]):
        (found,) = unbatch(results)[row]
        ours = list(zip(found.tokens, found.frames, found.durations, strict=True))
        assert ours == skipping_frames(model, values[row, :length], 2)
    assert results.lengths[0, 0] > 4


def test_resuming_chunk_by_chunk_finds_the_same():
    model, search = talkative_model(AdditiveJoiner), GreedySearch(2)
    encoded = Padded(tf.random.stateless_normal([2, 30, 8], [0, 0]), tf.constant([30, 16]))
    whole = tf.function(lambda x: search(model, x), autograph=False)(encoded)
    state, found = search.initial_state(model, 2), [[], []]
    resume = tf.function(lambda chunk, state: search.flush(search.advance(model, chunk, state)), autograph=False)
    for start in range(0, 30, 3):
        chunk = Padded(encoded.values[:, start : start + 3], tf.clip_by_value(encoded.lengths - start, 0, 3))
        new, state = resume(chunk, state)
        new = new.best()
        for row, count in enumerate(new.lengths):
            found[row] += np.stack([new.tokens[row], start + new.frames[row]], 1)[:count].tolist()
    for row, count in enumerate(whole.lengths):
        assert found[row] == np.stack([whole.tokens[row], whole.frames[row]], 1)[:count].tolist() != []
