"""The Dassl datasets of UTL's benchmarks, and of a user's image directory.

The readers are in utl/data/. docs/datasets.md gives each benchmark's layout and splits.
"""

from utl_dassl import api


@api.register_dataset
class OpenFolder(api.FolderDataset):
    """The images in DATASET.FOLDER, which has one subdirectory per class."""


class OpenBenchmark(api.BenchmarkDataset):
    """An override here applies to the dataset of every benchmark."""


@api.register_dataset
class OpenDigits(OpenBenchmark):
    benchmark = api.BENCHMARKS["digits"]


@api.register_dataset
class OpenClothing(OpenBenchmark):
    benchmark = api.BENCHMARKS["clothing"]


@api.register_dataset
class OpenCIFAR10(OpenBenchmark):
    benchmark = api.BENCHMARKS["cifar10"]


@api.register_dataset
class OpenCIFAR10Plus10(OpenBenchmark):
    benchmark = api.BENCHMARKS["cifar10+10"]


@api.register_dataset
class OpenCIFAR10Plus50(OpenBenchmark):
    benchmark = api.BENCHMARKS["cifar10+50"]


@api.register_dataset
class OpenCIFAR100(OpenBenchmark):
    benchmark = api.BENCHMARKS["cifar100"]


@api.register_dataset
class OpenTinyImageNet(OpenBenchmark):
    benchmark = api.BENCHMARKS["tinyimagenet"]


@api.register_dataset
class OpenTinyImageNetHard(OpenBenchmark):
    benchmark = api.BENCHMARKS["tinyimagenet-hard"]


@api.register_dataset
class OpenMiniImageNet(OpenBenchmark):
    benchmark = api.BENCHMARKS["miniimagenet"]


@api.register_dataset
class OpenTieredImageNet(OpenBenchmark):
    benchmark = api.BENCHMARKS["tieredimagenet"]


@api.register_dataset
class OpenImageNet200(OpenBenchmark):
    benchmark = api.BENCHMARKS["imagenet200"]


@api.register_dataset
class OpenINaturalist(OpenBenchmark):
    benchmark = api.BENCHMARKS["inaturalist"]


@api.register_dataset
class OpenImageNetEasy(OpenBenchmark):
    benchmark = api.BENCHMARKS["imagenet-easy"]


@api.register_dataset
class OpenImageNetHard(OpenBenchmark):
    benchmark = api.BENCHMARKS["imagenet-hard"]


@api.register_dataset
class OpenImageNetLT(OpenBenchmark):
    benchmark = api.BENCHMARKS["imagenet-lt"]


@api.register_dataset
class OpenImageNetOOD(OpenBenchmark):
    benchmark = api.BENCHMARKS["imagenet-ood"]


@api.register_dataset
class OpenPlaces365(OpenBenchmark):
    benchmark = api.BENCHMARKS["places365"]


@api.register_dataset
class OpenOODCIFAR10(OpenBenchmark):
    benchmark = api.BENCHMARKS["openood-cifar10"]


@api.register_dataset
class OpenOODCIFAR100(OpenBenchmark):
    benchmark = api.BENCHMARKS["openood-cifar100"]


@api.register_dataset
class OpenOODImageNet200(OpenBenchmark):
    benchmark = api.BENCHMARKS["openood-imagenet200"]


@api.register_dataset
class OpenOODImageNet(OpenBenchmark):
    benchmark = api.BENCHMARKS["openood-imagenet"]


# A benchmark from a later release than a copy of this file gets a generated subclass.
api.register_benchmarks(OpenBenchmark)
