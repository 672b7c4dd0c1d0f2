"""A small synthetic copy of OpenOOD 1.5's data directory, with its file names and line format."""

from tests.synthetic_large_datasets import write_image
from utl.data.imagenet import read_image_numbers
from utl.data.task import read_splits

CLASSIC_OUTLIERS = {
    "tin": "tin/val/images/val_{}.JPEG",
    "mnist": "mnist/test/8_{}.jpg",
    "svhn": "svhn/test/02200{}_2.jpg",
    "texture": "texture/gauzy/gauzy_013{}.jpg",
    "places365": "places365/field-cultivated/Places365_val_0003270{}.jpg",
}
LARGE_SCALE_OUTLIERS = {
    "ssb_hard": "ssb_hard/n11622368/n11622368_106{}.JPEG",
    "ninco": "ninco/amphiuma_means/amphiuma_means_00{}_13556194.jpg",
    "inaturalist": "inaturalist/images/98945524784c9c0{}.jpg",
    "openimage_o": "openimage_o/images/b85bd6c20e9c378{}.jpg",
}
OUTLIER_COUNT = 3


def write_list(root, benchmark, stem, entries):
    path = root / "benchmark_imglist" / benchmark / f"{stem}.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{image_path} {label}\n" for image_path, label in entries))


def write_outlier_lists(root, benchmarks, image_directory, templates):
    for set_name, template in templates.items():
        paths = [template.format(index) for index in range(OUTLIER_COUNT)]
        for path in paths:
            write_image(root / image_directory / path)
        for benchmark in benchmarks:
            write_list(root, benchmark, f"test_{set_name}", [(path, -1) for path in paths])


def write_openood_cifar(root):
    """Write both CIFAR benchmarks, with one training image and one test image per class."""
    for name, other_name in (("cifar10", "cifar100"), ("cifar100", "cifar10")):
        class_ids = read_splits(f"openood-{name}")[0]["known"]
        for subset_index, subset in enumerate(("train", "test")):
            first_number = 1000 * subset_index + 2 * len(class_ids)  # the name seeds the content
            entries = [
                (f"{name}/{subset}/{class_id}/{first_number + label:04}.png", label)
                for label, class_id in enumerate(class_ids)
            ]
            for path, _ in entries:
                write_image(root / "images_classic" / path)
            write_list(root, name, f"{subset}_{name}", entries)
        write_list(root, other_name, f"test_{name}", [(path, -1) for path, _ in entries[:5]])
    write_outlier_lists(root, ("cifar10", "cifar100"), "images_classic", CLASSIC_OUTLIERS)


def write_openood(root, imagenet_directory):
    """Write all four benchmarks. `imagenet_directory` is from `write_imagenet`."""
    write_openood_cifar(root)
    names = ("imagenet200", "imagenet")
    write_outlier_lists(root, names, "images_largescale", LARGE_SCALE_OUTLIERS)
    write_outlier_lists(root, names, "images_classic", {"textures": CLASSIC_OUTLIERS["texture"]})
    (root / "images_largescale" / "imagenet_1k").symlink_to(imagenet_directory)
    val_numbers = read_image_numbers("imagenet1k_val")
    for name, splits_file in zip(names, ("openood-imagenet200", "imagenet1k"), strict=True):
        wnids = read_splits(splits_file)[0]["known"]
        train = [f"imagenet_1k/train/{wnid}/{wnid}_1.JPEG" for wnid in wnids]
        test = [
            f"imagenet_1k/val/ILSVRC2012_val_{min(val_numbers[wnid]):08}.JPEG" for wnid in wnids
        ]
        for subset, paths in (("train", train), ("test", test)):
            entries = [(path, label) for label, path in enumerate(paths)]
            write_list(root, name, f"{subset}_{name}", entries)
