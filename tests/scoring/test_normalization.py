import pytest

from rnnt.data.text import TextNormalizer
from rnnt.errors import UserError
from rnnt.scoring.wer import default_normalization, scoring_normalizer
from tests.decoding.search_oracles import characters

CASED = TextNormalizer(case="keep", punctuation="keep")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("model", "UM MR SMITH WON'T PAY TWENTY DOLLARS FOR THE COLOUR ⁇"),
        ("basic", "um mr smith won't pay twenty dollars for the colour ⁇"),
        ("english", "mister smith will not pay $20 for the color ⁇"),
        ("none", "Um, Mr. Smith won't pay twenty dollars for the colour! ⁇"),
    ],
)
def test_each_normalisation_and_that_an_unknown_token_stays_an_error(name, expected):
    normalize = scoring_normalizer(name, TextNormalizer(case="upper"))
    assert normalize(" Um, Mr. Smith  won't pay twenty dollars for the colour! ⁇") == expected


def test_another_name_is_refused():
    with pytest.raises(UserError, match="Choose one of model, basic"):
        scoring_normalizer("french", CASED)


@pytest.mark.parametrize(
    ("learnt_from", "normalizer", "references", "expected"),
    [
        ("yes", TextNormalizer(), ["YES"], "model"),
        ("Yes.", TextNormalizer(keep="."), ["yes."], "model"),
        ("YES.", CASED, ["YES."], "model"),
        ("Yes.", CASED, ["no", "Yes."], "model"),
        ("Yes.", CASED, ["yes", "no"], "basic"),
        ("Yes.", CASED, ["YES"], "basic"),
        ("Yes, please.", CASED, ["Yes please"], "basic"),
        ("好。", CASED, ["好"], "basic"),
        ("3.5", TextNormalizer(), ["3"], "model"),
    ],
)
def test_capitals_are_scored_only_where_the_references_could_have_them(learnt_from, normalizer, references, expected):
    assert default_normalization(characters(learnt_from), normalizer, references) == expected
