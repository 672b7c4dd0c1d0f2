import pytest

from utl.common.errors import UTLError
from utl.common.name_normalization import normalize_name
from utl.data.class_names import read_names, resolve_class_names


@pytest.fixture
def parse_names(tmp_path):
    def write_and_read(content, directories=("001", "002")):
        (tmp_path / "names").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_names(tmp_path / "names", directories)

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        '001,"Café, small"\nn01,gold fish\n',
        "\ufeffFolder;Name\r\n1;Café, small\r\n;\r\nN01; gold  fish \r\n",
        "My classes\n\n\t1\tCafe\u0301, small\t\n\tn01\tgold fish\t\n\tn02\tshark\t\n",
        "001 Café, small\nn01 gold fish",
        "'001|Café, small\rn01|gold fish\r",
        'Name,Notes,Folder\n"Café, small",checked,001\n"gold fish",,n01\n',
        'id,name,folder\n1,gold fish,n01\n2,"Café, small",001\n',
        'wnid,name,images\n001,"Café, small",40\nn01,gold fish,35\n',
        'name,label\n001,"Café, small"\nn01,gold fish\n',
    ],
)
def test_names_file_is_read_in_any_dialect(parse_names, text):
    assert parse_names(text, ["001", "n01"]) == {"001": "Café, small", "n01": "gold fish"}


def test_note_column_does_not_replace_an_empty_name(parse_names):
    assert parse_names("folder,name,note\n001,,ask Ann\n002,kite,\n") == {"002": "kite"}


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("1,cat\n001,dog", "'cat'.*'dog'"),
        ("1,shirt,blue", "shirt . blue"),
        ("folder,name\n1,shirt,blue", "shirt . blue"),
        ("cat,001", "'001'"),
        ("1,café".encode("cp1252"), "UTF-8"),
        ("id,class,name\n1,002,goldfish\n2,001,red kite\n", "'id'.*'class'"),
        ("1,002,goldfish\n2,001,red kite\n", "'folder' and 'name'"),
        ('folder,name\n001,"red kite\n002,goldfish\n', "line 2"),
        ('001,"red kite\n002,12 inch disk"\n', "Line 1"),
        ('001 "red kite\n002 goldfish\n', "line 1"),
    ],
)
def test_ambiguous_names_file_raises(parse_names, content, pattern):
    with pytest.raises(UTLError, match=pattern):
        parse_names(content)


@pytest.mark.parametrize("directory", ["001", "n01443537", "class_3", "c0"])
def test_opaque_class_name_warns_about_the_names_option(caplog, directory):
    resolve_class_names(["7up", "猫", "001.Black_footed_Albatross"], None)
    assert resolve_class_names([directory, "cat"], {directory: "kite", "cat": "cat"}) == [
        "kite",
        "cat",
    ]
    assert not caplog.text
    assert resolve_class_names([directory, "cat"], None) == [directory, "cat"]
    assert "--names" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        ("t-shirt", "TShirt", "T_Shirt ", "t - shirt"),
        ("001", "1"),
        ("1-12", "1_12", "1 12"),
        ("Café", "CAFE\u0301"),
        ("class 3", "Class-3", "class3"),
    ],
)
def test_spellings_of_one_name_are_equal(names):
    assert len(set(map(normalize_name, names))) == 1


def test_signs_and_separators_between_digits_are_significant():
    names = ["1-12", "11-2", "112", "A", "A-", "A+", "-A", "-1", "1", "1.1", "1.10", "nan", "0"]
    names += ["T 5", "T -5", "grade A- eggs", "grade A eggs", "C", "C#", "1.0", "10"]
    assert len(set(map(normalize_name, names))) == len(names)
    assert resolve_class_names(names, None) == names


def test_duplicate_class_names_raise():
    with pytest.raises(UTLError, match=r"'001'.*'Red_Kite'"):
        resolve_class_names(["001", "Red_Kite"], {"001": "red kite"})
