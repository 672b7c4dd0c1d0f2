"""Write the files under 0.4.0/. Requires Dassl and an editable install of that release.

    python tests/release/make_fixtures.py

The files stand for what users have stored, so regenerate them only to add a file type. Those under
0.2.1/ and 0.3.0/ were written by this script as of commits 8dbcaac and ace5478.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from http.client import HTTPConnection
from importlib.metadata import entry_points
from pathlib import Path

import commands
import huggingface_hub.constants
import inputs
import torch
from click.testing import CliRunner

import utl

VERSION = "0.4.0"
FIXTURES = Path(__file__).absolute().parent / VERSION
CLIP_BACKBONE = "ViT-B/16"
REVIEW_TIMEOUT_SECONDS = 300
REVIEW_LABELS = {
    "apple/20.ppm": "apple",
    "bicycle/20.ppm": "bicycle",
    "zebra/20.ppm": "(refuse)",
    "zebra/21.ppm": "(refuse)",
}


def run_command(*arguments):
    """Run `utl` in this process, and return its standard output."""
    cli = entry_points(group="console_scripts")["utl"].load()
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def request_json(port, route, body=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=REVIEW_TIMEOUT_SECONDS)
    if body is None:
        connection.request("GET", route)
    else:
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    content = json.load(response)
    assert response.status < 300, content
    return content


def wait_until_idle(port):
    deadline = time.monotonic() + REVIEW_TIMEOUT_SECONDS
    while (status := request_json(port, "/api/status"))["busy"]:
        assert time.monotonic() < deadline, status
        time.sleep(0.2)
    assert not status.get("error"), status


def run_review():
    """Label four images in `utl review` and refit, for review.csv and utl+-reviewed-1.utl."""
    arguments = ["utl+.utl", "unlabelled", "-o", "review.csv", "--port", "0", "--no-browser"]
    command = [sys.executable, "-u", "-m", "utl", "review", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+)", server.stdout.readline())[1])
            wait_until_idle(port)
            image_records = request_json(port, "/api/model")["photos"]
            image_ids = {card["name"]: image_id for image_id, card in image_records.items()}
            labels = {image_ids[path]: label for path, label in REVIEW_LABELS.items()}
            request_json(port, "/api/decisions", labels)
            request_json(port, "/api/refit", {})
            wait_until_idle(port)
        finally:
            server.terminate()
    shutil.copy("review.csv", FIXTURES)


def record_outputs(model_file):
    arguments = [model_file, "images/test", "--format", "json"]
    if method_source := commands.get_method_source(model_file.stem):
        arguments += ["--method", method_source]
    top = [] if "one-class" in model_file.stem else ["--top", 2]
    return {
        "predict": json.loads(run_command("predict", *arguments, *top)),
        "evaluate": json.loads(run_command("evaluate", *arguments)),
    }


def write_models():
    model_commands = commands.get_model_commands(CLIP_BACKBONE, inputs.TIMM_BACKBONE)
    for model_name, arguments in model_commands.items():
        run_command(*arguments, "-o", f"{model_name}.utl")
        if model_name == "utl+":
            record_outputs(Path("utl+.utl"))  # adds the test images to the feature store
            shutil.copytree("cache/features", FIXTURES / "cache" / "features")
            run_review()
    (FIXTURES / "models").mkdir()
    outputs = {}
    for model_file in sorted(Path().glob("*.utl")):
        outputs[model_file.stem] = record_outputs(model_file)
        shutil.copy(model_file, FIXTURES / "models")
    (FIXTURES / "models" / "answers.json").write_text(json.dumps(outputs, indent=1))


def write_experiments():
    for arguments in commands.get_experiment_commands(CLIP_BACKBONE):
        run_command(*arguments)
    for trainer_name in commands.TRAINER_CONFIGS:
        commands.train_dassl_trainer(trainer_name, CLIP_BACKBONE)
    for directory in ("runs", "episodes", "dassl"):
        shutil.copytree(directory, FIXTURES / directory, ignore=shutil.ignore_patterns(".*"))


def main():
    assert utl.__version__ == VERSION
    shutil.rmtree(FIXTURES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.chdir(directory)
        os.environ.update(HOME=directory_name, UTL_CACHE=str(directory / "cache"))
        os.environ.pop("DATA", None)
        # The download directory of OpenAI's package, so that files store a name and not a path.
        (directory / ".cache" / "clip").mkdir(parents=True)
        torch.save(inputs.make_clip_state_dict(), directory / ".cache" / "clip" / "ViT-B-16.pt")
        huggingface_hub.constants.HF_HUB_CACHE = str(directory / "hub")
        huggingface_hub.constants.HF_HUB_OFFLINE = True
        inputs.write_timm_repository(directory / "hub")
        inputs.write_fit_inputs(directory)
        write_models()
        write_experiments()


if __name__ == "__main__":
    main()
