from pathlib import Path

import pytest

from mskacnn.errors import ModelError
from mskacnn.frozen.metadata import parse_metadata
from toy import build_toy_trained_model


def test_metadata_saved_by_notepad_reads_the_same():
    metadata = build_toy_trained_model().metadata
    assert parse_metadata(b"\xef\xbb\xbf" + metadata.to_json().replace(b"\n", b"\r\n"), Path("model.json")) == metadata


def test_a_misspelt_key_is_named_and_not_ignored():
    with pytest.raises(ModelError, match="max_shar"):
        parse_metadata(
            build_toy_trained_model().metadata.to_json().replace(b"max_share", b"max_shar"), Path("model.json")
        )
