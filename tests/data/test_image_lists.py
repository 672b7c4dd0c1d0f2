"""Image lists as outlier sets."""

import pytest

from tests.conftest import read_all_results
from tests.synthetic_large_datasets import write_image
from tests.synthetic_openood import write_openood_cifar
from utl.common.errors import UTLError
from utl.data.outliers import read_outliers


def read_paths(list_file):
    return {
        name: [image.name for image in images]
        for name, images in read_outliers([list_file]).items()
    }


@pytest.mark.parametrize(
    "content",
    [
        b"images/a.png -1\nimages/b 2.png -1\n",
        b"\xef\xbb\xbfimages/a.png\t7 \r\n\r\n images/b 2.png  0",
        b"images/a.png -1\nimages/b 2.png -1\nimages/a.png -1\n",
    ],
)
def test_paths_are_relative_to_the_list_in_any_dialect(tmp_path, content):
    expected = [tmp_path / "images" / name for name in ("a.png", "b 2.png")]
    for path in expected:
        write_image(path)
    (tmp_path / "test_night.txt").write_bytes(content)
    assert read_paths(tmp_path / "test_night.txt") == {"night": list(map(str, expected))}


@pytest.mark.parametrize(
    ("file_name", "content", "pattern"),
    [
        ("a.txt", b"a.png -1\nb.png\n", r"Line 2 of .*a\.txt.*b\.png"),
        ("a.txt", b"\n", r"a\.txt is empty"),
        ("a.txt", b"absent.png -1", r"a\.txt.*absent\.png"),
        ("a.txt", "a.png -1".encode("utf-16"), "UTF-8"),
        ("a.png", b"", r"\.txt.*a\.png"),
    ],
)
def test_invalid_list_raises(tmp_path, file_name, content, pattern):
    (tmp_path / file_name).write_bytes(content)
    with pytest.raises(UTLError, match=pattern):
        read_paths(tmp_path / file_name)


def test_openood_list_is_an_outlier_set_of_any_dataset(run_bench, tmp_path):
    write_openood_cifar(tmp_path)
    list_file = tmp_path / "benchmark_imglist" / "cifar10" / "test_svhn.txt"
    run_bench("--method", "clip", "--outliers", list_file, output="list")
    run_bench("--method", "clip", "--outliers", tmp_path / "images_classic" / "svhn")
    (actual,), (expected,) = (read_all_results(tmp_path / name) for name in ("list", "output"))
    assert list(actual["by_outlier_set"][actual["score"]]) == ["svhn"]
    assert actual["by_outlier_set"] == expected["by_outlier_set"]
