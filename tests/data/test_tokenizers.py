import functools
import io

import numpy as np
import pytest
import sentencepiece

from rnnt.data import tokenizers
from rnnt.data.tokenizers import CharacterTokenizer, HuggingFaceTokenizer, SentencePieceTokenizer
from rnnt.errors import UserError
from tests.support import ROOT

TEXTS = ["the cat sat on the mat", "l'été ﬁn", "привет мир", "नमस्ते दुनिया", "你好世界", "Then THE Cat", ""]
KINDS = [
    CharacterTokenizer,
    functools.partial(SentencePieceTokenizer, 60),
    functools.partial(SentencePieceTokenizer, 60, "unigram"),
]


def trained(kind, texts=TEXTS):
    tokenizer = kind()
    tokenizer.train(iter(texts))
    return tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_the_contract(kind, tmp_path, capfd):
    trained(kind).save(str(tmp_path / "old"))
    assert capfd.readouterr() == ("", "")
    tokenizer = kind()
    tokenizer.load(str((tmp_path / "old").rename(tmp_path / "new")))
    assert tokenizer.pieces == trained(kind).pieces
    assert tokenizer.size == len(set(tokenizer.pieces)) <= 60
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert all(0 < token < tokenizer.size for token in ids)
        assert "".join(tokenizer.pieces[token] for token in ids) == "".join(f"▁{word}" for word in text.split())
        assert tokenizer.decode(np.array([0, *ids, 0])) == text
    assert tokenizer.decode(tokenizer.encode("cat ☃")) == "cat ⁇"


@pytest.mark.parametrize("kind", KINDS)
def test_missing_and_damaged_files(kind, tmp_path):
    with pytest.raises(UserError, match="does not exist"):
        kind().load(str(tmp_path))
    trained(kind).save(str(tmp_path))
    for content in ("damaged", ""):
        next(tmp_path.iterdir()).write_text(content)
        with pytest.raises(UserError, match="is not a"):
            kind().load(str(tmp_path))
    with pytest.raises(UserError, match="empty after normalisation"):
        trained(kind, ["", " "])


def test_vocab_size_counts_the_blank_and_is_an_upper_limit():
    assert trained(functools.partial(SentencePieceTokenizer, 60)).size == 60
    assert 60 < trained(functools.partial(SentencePieceTokenizer, 5000)).size < 5000
    assert trained(functools.partial(SentencePieceTokenizer, 6), ["abc cab"]).size == 6
    with pytest.raises(UserError, match="VOCAB_SIZE to 6 or more"):
        trained(functools.partial(SentencePieceTokenizer, 5), ["abc cab"])


@pytest.mark.parametrize("kind", KINDS[1:])
def test_characters_outside_the_sample_and_in_long_texts_are_kept(kind, monkeypatch):
    monkeypatch.setattr(tokenizers, "_SAMPLED_SENTENCES", 5)
    tokenizer = trained(kind, ["ab " * 3000 + "ж", *["ab ba"] * 500, "ø"])
    assert tokenizer.decode(tokenizer.encode("жø")) == "жø"


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"pad_id": 0, "unk_id": 3},
        {"unk_id": 2, "bos_id": -1, "eos_id": -1, "user_defined_symbols": ["<blk>", "<sos/eos>"]},
        {"unk_id": 19, "bos_id": -1, "eos_id": -1},  # Id 0 is an ordinary piece.
    ],
)
def test_an_existing_model_is_adopted_whatever_its_id_0_means(layout, tmp_path):
    model, text = io.BytesIO(), TEXTS[0]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]), model_writer=model, vocab_size=20, model_type="bpe", minloglevel=2, **layout
    )
    (tmp_path / "theirs.model").write_bytes(model.getvalue())
    kind = functools.partial(SentencePieceTokenizer, model_file=str(tmp_path / "theirs.model"))
    trained(kind, []).save(str(tmp_path / "run"))
    (tmp_path / "theirs.model").unlink()
    tokenizer = kind()
    tokenizer.load(str(tmp_path / "run"))
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    for probe in (text, "at ☃"):
        assert 0 not in tokenizer.encode(probe)
        assert [tokenizer.pieces[i] for i in tokenizer.encode(probe)] == theirs.id_to_piece(theirs.encode(probe))
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_tokenizer_json_is_adopted_with_the_blank_moved_to_the_front(tmp_path):
    with pytest.raises(UserError, match="learns no vocabulary"):
        trained(HuggingFaceTokenizer)
    path = ROOT / "tests/fixtures/pretrained/tdt/tokenizer.json"
    trained(functools.partial(HuggingFaceTokenizer, str(path))).save(str(tmp_path))
    tokenizer = HuggingFaceTokenizer()
    tokenizer.load(str(tmp_path))
    assert (tokenizer.pieces[:2], tokenizer.pieces[-1]) == (["<blank>", "<unk>"], ".")
    ids = tokenizer.encode("to A☃.")
    assert [tokenizer.pieces[token] for token in ids] == ["▁t", "o", "▁", "A", "<unk>", "."]
    assert tokenizer.decode(np.array([0, *ids, 0])) == "to A."
    assert all(0 < token < tokenizer.size for token in tokenizer.encode("<blank>"))
