"""The examples of docs/own-method.md, as files."""

import re

from tests.conftest import PROJECT_ROOT, get_small_overrides, invoke_cli

MANUAL = (PROJECT_ROOT / "docs/own-method.md").read_text()
PYTHON_EXAMPLES = re.findall(r"```python\n(.*?)```", MANUAL, re.S)
OFFSETS, CONTEXT, MARGIN, ENTROPY_UTL, LOSS_CURVE, LOAD_RUN, LORA = PYTHON_EXAMPLES
(CONFIG_EXAMPLE,) = re.findall(r"```yaml\n(.*?)```", MANUAL, re.S)

# Its score is the number of batches that it has seen before.
BATCH_COUNTER_METHOD = """
import itertools

from utl.methods.clip import ZeroShot
from utl.scores import Decision


class Memory(ZeroShot):
    name = "memory"
    score_rules = ("batch",)

    def classifier(self):
        head, seen = self.head(), itertools.count()
        return lambda x: Decision(head(x).logits, {"batch": 0 * x[:, 0] + next(seen)})
"""

# Its score is the number of images that it has seen before, which it keeps in the model.
STREAM_METHOD = """
import torch

from utl.methods.clip import ZeroShot
from utl.scores import Decision


class Stream(ZeroShot):
    name = "stream"
    score_rules = ("seen",)
    adapts_to_stream = True
    seen = 0

    def classifier(self):
        def classify(x):
            self.seen += len(x)
            seen = self.seen - torch.arange(len(x), 0, -1)
            return Decision(self.head()(x).logits, {"seen": seen})

        return classify
"""

# Its score is the cosine to the nearest unlabelled image.
UNLABELLED_METHOD = """
from utl.methods.clip import ZeroShot
from utl.scores import Decision


class Pool(ZeroShot):
    name = "pool"
    score_rules = ("near",)
    uses_unlabelled = True

    def __init__(self, backbone, problem, settings):
        super().__init__(backbone, problem, settings)
        self.pool = problem.unlabelled
        self.notes["pool"] = 0 if self.pool is None else len(self.pool)

    def classifier(self):
        pool = self.head().classes if self.pool is None else self.pool
        return lambda x: Decision(self.head()(x).logits, {"near": (x @ pool.T).amax(dim=1)})
"""


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def write_copy(directory, original):
    """Write the method my-idea with `utl new`, and return its file."""
    path = directory / "my_idea.py"
    assert invoke_cli("new", "my-idea", "--from", original, "-o", path).exit_code == 0
    return str(path)


def get_copy_overrides(original):
    """Return the small overrides of `original`, under the keys of my-idea."""
    return [
        re.sub(r"^TRAINER\.\w+", "TRAINER.OPENMYIDEA", str(argument))
        for argument in get_small_overrides(original)
    ]
