"""The field task: train on rtl_433's captures as they were recorded, then report what is on the air in two scenes.

    python -m bench.field ../shared/recordings RUN

The folder has the captures, `field.tar.xz`, and `field.py`, which builds the scenes and scores the predictions.
"""

import argparse
import json
import runpy
import tarfile
import tempfile
from pathlib import Path

from bench.harness import save
from rffm import apply
from rffm.apply.classifier import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("run", help="a pretraining run, or a classifier that was already trained on the task")
    parser.add_argument("--set", action="append", default=[], dest="overrides", help="a setting of finetune")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    field = runpy.run_path(str(arguments.task / "field.py"))
    with tempfile.TemporaryDirectory() as name, tarfile.open(arguments.task / "field.tar.xz") as archive:
        archive.extractall((folder := Path(name)) / "captures", filter="data")
        field["build"](folder / "captures", folder)
        if not isinstance(classifier := load_model(arguments.run), apply.Classifier):
            classifier = apply.finetune(arguments.run, folder / "train", overrides=arguments.overrides)
        results = {"training": classifier.card.training}
        for scene in "narrow", "wide":
            apply.write_predictions(classifier, folder / f"{scene}.sigmf-meta", folder / scene)
            results[scene] = field["score"](folder / f"{scene}.json", folder / scene / f"{scene}.sigmf-meta")
    print(json.dumps(results, indent=1))
    save(arguments.out, classifier.device, results)


if __name__ == "__main__":
    main()
