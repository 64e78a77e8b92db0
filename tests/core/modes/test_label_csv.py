"""Label files, in the variations that editors and spreadsheets produce."""

import pytest

from gpl.errors import DatasetError
from gpl.modes.label_csv import read_labels

CANONICAL_TEXT = "episode,mode\n0,far côté\n1,near\n2,near\n"


@pytest.mark.parametrize(
    "content",
    [
        *(CANONICAL_TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(CANONICAL_TEXT.replace(",", delimiter).encode() for delimiter in (";", "\t", " | ", ", ")),
        *(CANONICAL_TEXT.replace("\n", newline).encode() for newline in ("\r\n", "\r", "\n\n", ",,\n,,,\n")),
        "sep=;\nMy labels, 3 May;\n\nEpisode Index;MODE\n0;far côté\n1;near\n2;Near \n3;\n".encode(),
        'Notes,Label,Episode #\n"slow, shaky",far côté,0\n,near,1-2\n'.encode(),
        "0,far côté\n1.0,near\nepisode_000002,near".encode(),
        ",episode,mode\n7,0,far côté\n8,1,near\n9,2,near\n,episode,mode\n9,2,near\n".encode(),
    ],
)
def test_encoding_delimiter_and_layout_do_not_change_the_labels(tmp_path, content):
    path = tmp_path / "labels.csv"
    path.write_bytes(content)
    assert read_labels(path) == {0: "far côté", 1: "near", 2: "near"}


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"episode,mode\n0,left\n0,right\n", "line 3: episode 0 is both"),
        (b"episode,mode\n1.5,left\n", "line 2: '1.5'"),
        (b"episode,mode\n0-999999999,left\n", "line 2"),
        (b"episode,mode\n#REF!,left\n", "line 2: '#REF!'"),
        (b"episode,mode\n", "labels no episode"),
        (b"", "needs a header"),
        (b"0,1,left\n1,0,right\n", "needs a header"),
        (b"PK\x03\x04", "Save the sheet as CSV"),
    ],
)
def test_invalid_label_file_raises(tmp_path, content, expected_message):
    path = tmp_path / "labels.csv"
    path.write_bytes(content)
    with pytest.raises(DatasetError, match=expected_message):
        read_labels(path)


@pytest.mark.parametrize(
    ("text", "expected_labels"),
    [
        ("episode,name,strategy\n0,operator-a,left\n1,operator-a,right\n", {0: "left", 1: "right"}),
        ("episode,name\n0,left\n", {0: "left"}),
        ("episode mode\n0 left corner\n1 left side \n", {0: "left corner", 1: "left side"}),
        ("episode,mode\n0,δ\n1,right\n", {0: "δ", 1: "right"}),
        ("PK lab\nepisode,mode\n0,left\n", {0: "left"}),
        ("Session 3, cubes\n0,left\n", {0: "left"}),
    ],
)
def test_mode_is_read_whole_and_from_the_right_column(tmp_path, text, expected_labels):
    path = tmp_path / "labels.csv"
    path.write_text(text, encoding="utf-8")
    assert read_labels(path) == expected_labels


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("03-May,left\n6,right\n", "line 1: '03-May'"),
        ("Labels\nMay 3,right\n6,right\n", "line 2: 'May 3'"),
        ("episode,label,strategy\n0,good,left\n", "'label' and 'strategy'"),
        ("demo,episode,mode\n1,0,left\n", "'demo' and 'episode'"),
        ("mode episode\nleft corner 0\n", "line 2 has more words"),
    ],
)
def test_ambiguous_file_raises_with_its_cause(tmp_path, text, expected_message):
    path = tmp_path / "labels.csv"
    path.write_text(text)
    with pytest.raises(DatasetError, match=expected_message):
        read_labels(path)
