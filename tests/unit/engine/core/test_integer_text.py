"""Integers that were stored as floats."""

from bidreplay.engine.core.integer_text import restore_vocabulary_integers


def test_stored_vocabulary_matches_restored_values_without_duplicates():
    assert restore_vocabulary_integers(["300.0", None, "7.0", "7", "1.5"]) == ["300", None, "7.0", "7", "1.5"]
