"""Warnings about a run's data that need no audio: text that cannot be learnt, and evaluation that is not held out."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping

from rnnt.data.corpus import Corpus, Utterance
from rnnt.data.reports.report import count_characters, show_character
from rnnt.data.tokenizers import Tokenizer

_EXAMPLES = 10
_FIX = "Change the text, the TextNormalizer or the tokenizer."


def audit_training_data(
    train: Corpus,
    evaluation: Mapping[str, Corpus],
    normalizer: Callable[[str], str],
    tokenizer: Tokenizer,
    fix: str | None = None,
) -> list[str]:
    """Warns of characters that the tokenizer cannot write, and of utterances or speakers that are not held out.

    Args:
        train: The training corpus.
        evaluation: The evaluation sets by name.
        normalizer: From a transcript as given to the text that is tokenized.
        tokenizer: Already trained or loaded.
        fix: What to advise about characters of the training corpus, if not to change the text or the tokenizer.

    Returns:
        The warnings, for the caller to log.
    """
    warnings = list(_unwritable("The training data", train, normalizer, tokenizer, fix or _FIX))
    for name, corpus in evaluation.items():
        warnings += _unwritable(f"The evaluation set {name!r}", corpus, normalizer, tokenizer, _FIX)
    return warnings + list(_shared(train, evaluation))


def _unwritable(
    name: str, corpus: Corpus, normalizer: Callable[[str], str], tokenizer: Tokenizer, fix: str
) -> Iterator[str]:
    counts = count_characters(map(normalizer, corpus.texts()))
    lost = tokenizer.missing(character for character, _ in counts.most_common())
    if lost:
        first = next(utterance for utterance in corpus if lost[0] in normalizer(utterance.text))
        listing = _some([f"{show_character(character)} ({counts[character]:,})" for character in lost])
        yield (
            f"{name} has characters that the tokenizer cannot write, so their words will always be wrong: {listing}. "
            f"The first is at {first.origin}. {fix}"
        )


def _keys(utterance: Utterance) -> tuple[object, ...]:
    """An utterance is known by its audio or, in a copy or a shard, by its id, text and duration together."""
    return utterance.audio_key, (utterance.id, utterance.text, round(100 * utterance.duration))


def _shared(train: Corpus, evaluation: Mapping[str, Corpus]) -> Iterator[str]:
    """Indexes the evaluation sets, which are small, and passes over the training data once."""
    places = defaultdict(list)
    for name, corpus in evaluation.items():
        for row, utterance in enumerate(corpus):
            for key in _keys(utterance):
                places[key].append((name, row))
    twins: dict[str, dict[int, str]] = {name: {} for name in evaluation}
    speakers = set()
    for utterance in train if evaluation else ():
        speakers.add(utterance.speaker)
        for key in _keys(utterance):
            for name, row in places.get(key, ()):
                twins[name].setdefault(row, utterance.origin)
    for name, corpus in evaluation.items():
        yield from _shared_utterances(name, corpus, twins[name])
        yield from _shared_speakers(name, corpus, speakers)


def _shared_utterances(name: str, corpus: Corpus, twins: dict[int, str]) -> Iterator[str]:
    if twins:
        row = min(twins)
        yield (
            f"{len(twins):,} of the {len(corpus):,} utterances of the evaluation set {name!r} are also trained on, "
            f"which flatters its error rate. The first is at {corpus[row].origin} and at {twins[row]}."
        )


def _shared_speakers(name: str, corpus: Corpus, trained: set[str | None]) -> Iterator[str]:
    speakers = {utterance.speaker for utterance in corpus if utterance.speaker}
    if shared := sorted(speaker for speaker in speakers if speaker in trained):
        yield (
            f"{len(shared):,} of the {len(speakers):,} speakers of the evaluation set {name!r} are also trained on, "
            f"so it says less about new voices: {_some([f'{speaker:.24}' for speaker in shared])}."
        )


def _some(items: list[str]) -> str:
    return ", ".join(items[:_EXAMPLES]) + (f" and {len(items) - _EXAMPLES:,} more" if len(items) > _EXAMPLES else "")
