import numpy as np
import pytest

from rnnt.system import cache, parallel
from rnnt.system.cache import Cache, Measurements

ARRAYS = {"numbers": np.arange(5.0)}


def must_not_compute():
    pytest.fail("computed again")


def test_arrays_are_kept_until_their_version_changes(private_cache):
    Cache("kind", "key", 1).get(lambda: ARRAYS)
    np.testing.assert_equal(Cache("kind", "key", 1).get(must_not_compute), ARRAYS)
    assert Cache("kind", "other", 1).load() is None
    assert Cache("kind", "key", 2).get(dict) == {}
    assert len(list(private_cache.glob("rnnt/kind/*"))) == 1


def test_no_damaged_byte_gives_a_wrong_result_or_an_error(private_cache):
    Cache("kind", "key").save(ARRAYS)
    (path,) = private_cache.glob("rnnt/kind/*")
    content = path.read_bytes()
    for place in range(len(content)):
        flipped = bytearray(content)
        flipped[place] ^= 0x41
        path.write_bytes(flipped)
        found = Cache("kind", "key").load()
        assert found is None or found["numbers"].tolist() == [0, 1, 2, 3, 4]


def test_an_unwritable_folder_warns_once(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(cache, "_SAVE_EVERY_SECONDS", -1)
    with Measurements(Cache("kind", "key")) as measurements:
        assert [measurements.get(key, lambda: 2.5) for key in "abc"] == [2.5] * 3
    assert len(caplog.messages) == 1 and "Set XDG_CACHE_HOME" in caplog.text


def test_measurements_from_many_threads_survive_a_process_that_never_exits_the_context(monkeypatch):
    monkeypatch.setattr(cache, "_SAVE_EVERY_SECONDS", -1)
    killed = Measurements(Cache("kind", "key"))
    list(parallel.thread_map(lambda key: killed.get(key, lambda: key / 7), range(20), threads=4))
    with Measurements(Cache("kind", "key")) as resumed:
        assert [resumed.get(key, must_not_compute) for key in range(20)] == [key / 7 for key in range(20)]
