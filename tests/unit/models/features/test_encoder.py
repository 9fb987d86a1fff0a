"""Tests of feature encoding."""

import pyarrow as pa
import pytest

from bidreplay.models.features.encoder import FeatureEncoder


def fit_encoder(columns, **options):
    return FeatureEncoder.fit({"user": list(columns)}, pa.record_batch(columns), **options)


def test_encoder_shares_one_id_among_rare_values_and_one_vocabulary_among_page_features():
    features = pa.record_batch({"page": ["home"] * 5 + ["rare"], "referrer": [None] * 5 + ["home"]})
    encoder = FeatureEncoder.fit({"page": ["page"], "context": ["referrer"]}, features)
    ids = encoder.encode(pa.record_batch({"page": ["home", "rare", None], "referrer": ["home", "new", None]}))
    assert ids.tolist() == [[0, 0], [2, 2], [1, 1]]


@pytest.mark.parametrize("repeat_count", [1, 500])
def test_encode_gives_same_ids_for_text_and_indices_at_any_batch_size(repeat_count):
    encoder = fit_encoder({"os": ["ios"] * 4 + ["linux"] * 3, "region": ["north"] * 7})
    features = pa.record_batch({"os": ["linux", "other"] * repeat_count, "region": ["south", "north"] * repeat_count})
    expected_ids = [[1, 4], [2, 3]] * repeat_count
    assert encoder.encode(features).tolist() == expected_ids
    assert encoder.encode(encoder.encode_indices(features)).tolist() == expected_ids


def test_unseen_bits_mark_features_with_unknown_values():
    encoder = fit_encoder({"os": ["ios"] * 3, "region": ["north"] * 3})
    ids = encoder.encode(pa.record_batch({"os": ["ios", "new", "new"], "region": ["new", "north", "new"]}))
    assert encoder.compute_unseen_bits(ids).tolist() == [[0b0100_0000], [0b1000_0000], [0b1100_0000]]


def test_encoder_bins_fractional_numbers_and_only_declared_integers():
    integers = [str(number) for number in range(1000)]
    columns = {"score": [f"{number},5" for number in integers], "age": integers, "zip": integers, "os": ["ios"] * 1000}
    encoder = fit_encoder(columns, numeric_features={"age", "os"})
    assert list(encoder.bin_edges) == ["score", "age"]
    assert encoder.bin_edges["score"][15] == 500


def test_encoder_expands_list_into_one_feature_for_each_frequent_item():
    encoder = fit_encoder({"tags": ["a, b", "b;a", "a|b", "a", "rare"]}, list_features={"tags"})
    assert encoder.features == ["tags=a", "tags=b"]
    assert encoder.input_columns == ["tags"]
    # "yes" is the only frequent value of both features, so "no" has the unknown id.
    assert encoder.encode(pa.record_batch({"tags": ["b", "new;a"]})).tolist() == [[1, 2], [0, 3]]
