import os
from pathlib import Path

import pytest

from tests import support
from tools import prepare_an4


def test_an4_is_split_by_speaker_with_its_test_set_whole(tmp_path):
    if "RNNT_TEST_DATA" not in os.environ:
        pytest.skip("RNNT_TEST_DATA names no folder of real corpora")
    assert prepare_an4.main([str(Path(os.environ["RNNT_TEST_DATA"], "an4")), str(tmp_path)]) == 0
    train, dev, test = (support.read_rows(tmp_path / f"{name}.jsonl") for name in ("train", "dev", "test"))
    assert (len(train) + len(dev), len(test), sum(len(row["text"].split()) for row in test)) == (948, 130, 773)
    assert not {row["speaker"] for row in train} & {row["speaker"] for row in dev + test}
