import pytest

from utl.vocabulary.word_filter import WordFilter, read_words


@pytest.mark.parametrize(
    "text",
    [
        "zarf\ntrellis, lattice\n747\n",
        '\ufeffsep=;\r\n"zarf";\r\n;\r\ntrellis;lattice\r\n747;\r\n',
        "# my words\n1\tzarf\n2\ttrellis\tlattice\n747",
    ],
)
def test_word_list_is_read_in_any_dialect(tmp_path, text):
    (tmp_path / "words").write_bytes(text.encode())
    assert read_words(tmp_path / "words") == ["zarf", "trellis, lattice", "747"]


def test_class_is_excluded_in_any_unicode_normalization():
    assert not WordFilter.from_names(["Cafe\u0301s"]).allows("café")
