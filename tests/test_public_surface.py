from tests import public_surface, support


def test_nothing_public_is_lost_changed_or_added_by_accident():
    promised = set((support.ROOT / "tests/fixtures/public_surface.txt").read_text().splitlines())
    offered = set(public_surface.lines())
    # A default counts too: a stored config.gin holds only what was bound.
    assert not promised - offered, "Programs and stored runs rely on these. Only a new last argument may change one."
    assert not offered - promised, "These would be public for good. Make them private, or add them to the file."
