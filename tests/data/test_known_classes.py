import pytest

from tests.conftest import assert_cli_error, invoke_cli, read_all_results
from utl.common.errors import UTLError
from utl.data.known_classes import make_known_split
from utl.data.task import ImageDataset
from utl.experiments.explaining.run_loader import find_task
from utl.vocabulary.word_filter import Category

NAMES = ["tench, Tinca", "great white shark", "hen", "A-380", "go-kart"]
IDS = [f"n0{index}" for index in range(5)]
DATASET = ImageDataset(list(map(Category, IDS, NAMES)), {name: ["image"] for name in IDS}, {})


def read_split(tmp_path, text, dataset=DATASET):
    (tmp_path / "known.csv").write_bytes(text.encode())
    return make_known_split(str(tmp_path / "known.csv"), dataset)


def test_the_base_classes_are_the_first_half_rounded_up():
    assert make_known_split("base", DATASET) == {"known": IDS[:3]}


@pytest.mark.parametrize(
    "text",
    [
        "n00\nn01\nn04\n",
        "\ufeffClass\r\nGo Kart\r\n\r\ntench, Tinca\r\nGreat_White_Shark",
        "great white shark\ntench, Tinca\ngo kart\n",
        "n00 tench, Tinca\nn01 great white shark\nn04 go-kart\n",
        "4, 0, 1",
        "1 tench, Tinca\n2 great white shark\n3 go-kart\n",
        "1. n00\n2. great white shark\n3. go kart\n",
        "name,count\nn00,3\ngreat white shark,2\ngo-kart,300\n",
        "index,name\n1,n00\n2,n01\n3,go-kart,known\n",
        "n00;known\nn01;Known\nn04;\n",
    ],
)
def test_class_list_is_read_in_any_dialect(tmp_path, text):
    assert read_split(tmp_path, text) == {"known": ["n00", "n01", "n04"]}


@pytest.mark.parametrize("text", ["hen\nA-380,unknown", "2,known\n3,unknown", "hen\nn03 unknown"])
def test_a_list_may_name_the_unknown_classes_too(tmp_path, text):
    assert read_split(tmp_path, text) == {"known": ["n02"], "unknown": ["n03"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("hen\nrooster", "'rooster'.* 2 "),
        ("1 hen\n2 rooster", "'2 rooster'.* 2 "),
        ("0,3\n1,2", "'0 3'.* 1 "),
        ("hen,3,go-kart", "'hen 3 go-kart'"),
        ("5", "'5'.* 5 "),
        ("name\n", "known.csv"),
        ("hen,known\nhen,unknown", "known.csv.*'n02'"),
    ],
)
def test_invalid_class_list_raises(tmp_path, text, cause):
    with pytest.raises(UTLError, match=cause):
        read_split(tmp_path, text)


def test_number_is_not_an_index_if_class_names_are_numbers(tmp_path):
    dataset = ImageDataset([Category(name, name) for name in "123"], {}, {})
    assert read_split(tmp_path, "1", dataset) == {"known": ["1"]}
    with pytest.raises(UTLError, match="'0'"):
        read_split(tmp_path, "0", dataset)


def test_number_beside_a_name_must_not_be_the_id_of_another_class(tmp_path):
    dataset = ImageDataset([Category("1", "cat"), Category("2", "dog")], {}, {})
    assert read_split(tmp_path, "2 dog", dataset) == {"known": ["2"]}
    with pytest.raises(UTLError, match="'1 dog'"):
        read_split(tmp_path, "1 dog", dataset)


def test_each_class_list_has_separate_runs_that_reload(run_bench, tmp_path):
    file = tmp_path / "easy.txt"
    for text in ("two\nseven", "two\nsix"):
        file.write_text(text)
        assert run_bench("DATASET.KNOWN", file, splits=()).exit_code == 0
    results = read_all_results(tmp_path / "output")
    assert {result["dataset"] for result in results} == {"digits-known-easy"}
    assert sorted(result["classes"] for result in results) == [["two", "seven"], ["two", "six"]]
    assert_cli_error(
        run_bench("DATASET.KNOWN", file, "DATASET.NUM_KNOWN", 3),
        "DATASET.KNOWN",
        "DATASET.NUM_KNOWN",
    )
    assert_cli_error(run_bench("DATASET.KNOWN", "base", splits=[1]), "split", "'1'")
    run_bench("DATASET.KNOWN", "Base", output="base")
    assert read_all_results(tmp_path / "base")[0]["classes"] == [
        "zero",
        "one",
        "two",
        "three",
        "four",
    ]
    assert invoke_cli("explain", tmp_path / "base").exit_code == 0


def test_a_run_that_records_no_list_is_explained_with_the_list_named(run_bench, tmp_path):
    (file := tmp_path / "easy.txt").write_text("two\nseven")
    run_bench("DATASET.KNOWN", file)
    (result,) = read_all_results(tmp_path / "output")
    with pytest.raises(UTLError, match="--known"):
        find_task(result, {})  # a Dassl run records no data source
    assert list(find_task(result, {"known": str(file)}).class_names) == ["two", "seven"]
    file.rename(moved := tmp_path / "moved.txt")
    assert invoke_cli("explain", tmp_path / "output", "--known", moved).exit_code == 0
