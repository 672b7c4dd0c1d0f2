import pytest

from tests.classifier.synthetic_images import run_evaluate, run_predict, write_classes
from tests.conftest import assert_cli_error, invoke_cli
from utl.common.errors import UTLError
from utl.data.manifest import read_manifest


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a b.jpg", "c.jpg"):
        (tmp_path / "in" / name).touch()

    def read_content(content, columns=()):
        (tmp_path / "list.csv").write_bytes(content.encode() if type(content) is str else content)
        records = read_manifest(tmp_path / "list.csv", columns)
        return {
            label: [(image.name.removeprefix(f"{tmp_path}/"), group or None)]
            for image, label, group, _ in records
        }

    return read_content


@pytest.mark.parametrize(
    "text",
    [
        'path,label,group\nin/a b.jpg,"Café, small",x\nin/c.jpg,oak\n',
        "\ufeffPath;Label;Group;\r\nin\\a b.jpg; Café, small ;X;\r\n;;;\r\nin\\c.jpg;oak;;\r\n",
        "My train_directory\n\nGroup\tNotes\tClass\tFile name\nx\t\tCafe\u0301, small\tin/a b.jpg\n"
        "\tblurred\toak\tin/c.jpg",
        'in/c.jpg,oak,\n"in/a b.jpg","Café, small","x"',
    ],
)
def test_manifest_parsing_is_independent_of_encoding_and_dialect(read, text):
    assert read(text) == {"Café, small": [("in/a b.jpg", "x")], "oak": [("in/c.jpg", None)]}


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("path,label\nin/c.jpg,shirt,blue", "Line 2 "),
        ('path,label\nin/c.jpg,"oak\nin/a b.jpg,elm"', "Line 2 "),
        ("path,label\nin/c.jpg,", "line 2 has no label"),
        ("path,label\nin/gone.jpg,oak", "line 2: .*in/gone.jpg"),
        ("path,label\nin/c.jpg,#N/A", "line 2 has no label"),
        ("id,image,choice,time\n1,in/c.jpg,oak,3", "id, image, choice, time.*--columns"),
        ("image,choice\nin/c.jpg,oak", "--columns"),
        ("path,label,label\nin/c.jpg,oak,elm", "label"),
        ("in/c.jpg,oak\npath,label\nin/a b.jpg,elm", "Line 1 "),
        ("path,label\n", "list.csv"),
        ("in/c.jpg,café".encode("cp1252"), "UTF-8"),
    ],
)
def test_an_ambiguous_list_is_rejected(read, content, pattern):
    with pytest.raises(UTLError, match=pattern):
        read(content)


def test_columns_can_be_named(read):
    text = 'id,image,choice,who,note\n1,in/c.jpg,oak,Ann,"two\nlines"\n'
    assert read(text, ["Image", "choice", "who"]) == {"oak": [("in/c.jpg", "ann")]}
    with pytest.raises(UTLError, match="id, image, choice"):
        read(text, ["image", "choice", "sitting"])


def write_list(path, rows):
    path.write_text("\n".join(["path,label,group", *(",".join(map(str, row)) for row in rows)]))
    return path


def test_labels_that_look_like_numbers_are_classes(fit, model, train_directory, tmp_path):
    labels, paths = (
        ["A", "A-", "-1", "1", "1.1", "1.10", "nan", "NA"],
        sorted(train_directory.glob("*/*")),
    )
    listed = write_list(tmp_path / "list.csv", zip(paths, labels * 3, strict=True))
    fit("--method", "prototypes", directory=listed)
    top = run_predict(model, paths[0], "--top", 9)[0]["top"]
    assert sorted(entry["label"] for entry in top) == sorted(labels)
    write_list(listed, zip(paths, ["oak", "Oak", "elm"] * 8, strict=True))
    assert_cli_error(fit(directory=listed), "oak", "Oak")


def test_multiple_sources_equal_one_directory_and_a_later_label_overrides(
    fit, train_directory, model, weights_file
):
    new = write_classes(train_directory.parent / "new", "abcd", 20, 1)
    rejects = write_classes(train_directory.parent / "rejects", [None] * 4 + ["mixed"], count=3)
    fit("--method", "prototypes", "--reject", rejects)
    before = run_predict(model, new)
    more = train_directory.parent / "more"
    (more / "UNKNOWN").mkdir(parents=True)
    (train_directory / "unknown" / "0.png").rename(more / "UNKNOWN" / "0.png")
    stray = (train_directory / "unknown" / "1.png").rename(
        min(train_directory.iterdir()) / "stray.png"
    )
    rows = [(stray, "unknown"), *((path, "(Refuse)") for path in rejects.glob("*/*"))]
    listed = write_list(train_directory.parent / "list.csv", rows)
    words = [
        train_directory,
        more,
        listed,
        "-o",
        model,
        "--backbone",
        weights_file,
        "--method",
        "prototypes",
    ]
    assert invoke_cli("fit", *words, "trainer.openprototypes.folds", 4).exit_code == 0
    assert run_predict(model, new) == before
    assert_cli_error(invoke_cli("fit", train_directory, "gone.csv", *words[3:]), "gone.csv")


def test_image_in_a_training_group_is_excluded(fit, train_directory, model, tmp_path):
    rows = [(path, path.parent.name, f"day {path.stem}") for path in train_directory.glob("*/*")]
    fit("--method", "prototypes", directory=write_list(tmp_path / "train.csv", rows))
    same, new = sorted(write_classes(tmp_path / "test", [None, "unknown"], 20, 2).glob("*/*"))
    test = write_list(
        tmp_path / "test.csv", [(same, "unknown", "Day_3"), (new, "unknown", "day 9")]
    )
    assert run_evaluate(model, test)["left_out"] == [str(same)]


def test_a_list_fits_and_evaluates_as_its_directory_does(fit, train_directory, model, tmp_path):
    def write_manifest(directory, group=lambda path: ""):
        rows = [f"{path},{path.parent.name},{group(path)}" for path in directory.glob("*/*")]
        (tmp_path / "list.csv").write_text("\n".join(["path,label,group", *rows]))
        return tmp_path / "list.csv"

    fit("--method", "prototypes")
    before = run_predict(model, train_directory)
    fit("--method", "prototypes", directory=write_manifest(train_directory))
    assert run_predict(model, train_directory) == before
    test = write_classes(tmp_path / "test", [None, "unknown", None, "new"], 20, 2)
    assert run_evaluate(model, write_manifest(test)) == run_evaluate(model, test)
    sittings = write_manifest(train_directory, lambda path: int(path.stem) // 4)
    assert "should keep 85.7%" in fit("--method", "prototypes", directory=sittings).stdout
