"""What makes two starts, or two ranks, the same run."""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rffm.checkpoint import FORMAT_1
from rffm.config import Config
from rffm.data import Batches
from rffm.data.contents import content_hashes
from rffm.data.sources import Recorded
from rffm.errors import ConfigError, listed
from rffm.pretrain.ranks import Ranks
from rffm.runtime import Runtime

# These do not change what is learned, beyond rounding. `train.steps` may, and the choice of checkpoint sees to that.
FREE = (
    *("device", "precision", "backend", "compile", "model.recompute"),
    *("data.paths", "data.sources"),  # what counts is the recordings that they lead to
    *("train.steps", "train.micro_batch_tokens", "train.log_every", "train.tensorboard"),
    *("train.validate_every", "train.validation_batches", "train.checkpoint_every", "train.keep_checkpoints"),
)
FIXED = ("model", "objective", "optimizer.name")  # a checkpoint would not fit


class Data(NamedTuple):
    """A run's recordings, identified by content."""

    digest: str
    files: dict[str, str]  # a hash for each name: only to say what has changed
    trained: Mapping[str, int] = {}  # for each content hash, the sample up to which the run has trained on it

    @classmethod
    def of(cls, training: Batches, held_out: Batches | None, earlier: "Data | None" = None) -> "Data":
        sides = [batches.source.contents() if batches else [] for batches in (training, held_out)]
        files: dict[str, str] = {}
        for name, digest in sides[0] + sides[1]:
            files[name] = files.get(name, "") + digest
        hashes = " | ".join(" ".join(digest for _, digest in side) for side in sides)
        digest, trained = hashlib.sha256(hashes.encode()).hexdigest(), dict(earlier.trained if earlier else {})
        places = [*_places(training).values()]
        if earlier and not earlier.trained and earlier.digest != digest:  # format 1 noted names, and not their sides
            places += _places(held_out, earlier.files).values()
        for key, _, end in places:
            trained[key] = max(end, trained.get(key, 0))
        return cls(digest, files, trained)

    def unseen(self, held_out: Batches | None) -> Batches | None:
        """Return the held-out data, less any that the run trained on before its recordings changed."""
        seen = [row for row, (key, start, _) in _places(held_out).items() if start < self.trained.get(key, 0)]
        if not (seen and held_out and isinstance(source := held_out.source, Recorded)):
            return held_out
        rest = source.segments[np.delete(np.arange(len(source.segments)), seen)]
        return replace(held_out, source=Recorded(rest, source.sources, held_out.config)) if rest else None

    def validation_set(self, config: Config) -> int:
        """Return a number that two validations share if they have the same windows, so that their losses compare."""
        unseen = {"paths", "sources", "metadata_dropout", *(["augment"] if config.views == 1 else [])}
        # A later setting counts only where it differs from what format 1 did, so that an old run keeps its number.
        later = FORMAT_1["config"]["data"] | {"pulse_fraction": 0}
        unseen |= {key for key, value in later.items() if getattr(config.data, key) == value}
        data = config.data.model_dump(mode="json", exclude=unseen)
        if not config.data.channel.adc_headroom_db:
            del data["channel"]["adc_headroom_db"]
        facts = self.digest, config.seed, config.train.validation_batches, data
        return zlib.crc32(json.dumps(facts, sort_keys=True).encode())

    def since(self, old: dict[str, str]) -> str:
        """Return, as text, how the recordings differ from those files."""
        found = {"new": self.files.keys() - old.keys(), "missing": old.keys() - self.files.keys()}
        if not any(found.values()):  # a new or missing file may move the split, and with it the others' hashes
            found = {"changed, or split differently": {name for name in old if self.files[name] != old[name]}}
        lists = (f"{kind}: {listed(sorted(names), 3)}" for kind, names in found.items() if names)
        return "; ".join(lists) or "other recordings, or another order"


def _places(batches: Batches | None, names: Collection[str] | None = None) -> dict[int, tuple[str, int, int]]:
    """Return the content hash, start and end of each row of the segments, or of those from recordings with `names`.

    A data set's examples never change sides, and are left out.
    """
    if not (batches and isinstance(batches.source, Recorded)):
        return {}
    segments = batches.source.segments
    rows = np.flatnonzero(segments.each(lambda x: x.examples is None and (names is None or x.name in names)))
    own = segments[rows]
    places = zip(map(str, content_hashes(own).tolist()), own.start.tolist(), own.end.tolist(), strict=True)
    return dict(zip(rows.tolist(), places, strict=True))


def changed_settings(old: Config, new: Config) -> dict[str, str]:
    """Return the keys that make `new` another run, each with its old and new value."""
    before, after = (dict(_flat(config.model_dump(mode="json"))) for config in (old, new))
    changed = (key for key in before | after if key not in FREE and before.get(key) != after.get(key))
    return {key: f"was {before.get(key)}, and is now {after.get(key)}" for key in changed}


def refuse_changes(run: object, changes: dict[str, str], allow: Collection[str]) -> None:
    """Raise unless `allow` names each changed key or its section. `data` allows new recordings, and no setting."""
    sections = set(allow) - {"data"}
    refused = [key for key in changes if _within(key, FIXED) or not (key in allow or _within(key, sections))]
    if not refused:
        return
    advice = "Choose another folder"
    if not any(_within(key, FIXED) for key in refused):
        advice += f", or resume with the change by adding {' '.join(f'--allow {key}' for key in refused)}"
    lines = [f"{run} already holds a run, and a different one:", *(f"  {key}: {changes[key]}" for key in refused)]
    raise ConfigError("\n".join([*lines, advice]))


def refuse_unlike_ranks(ranks: Ranks, runtime: Runtime, data: Data) -> None:
    """Raise if the ranks differ, as `auto` may on different machines. All ranks call it together."""
    own = dict(_flat(runtime.config.model_dump(mode="json", exclude={"data": {"paths", "sources"}})))
    own |= {"device": runtime.device.type, "precision": str(runtime.dtype), "backend": runtime.backend}
    first, *others = ranks.gather(own | {"compile": runtime.compile, "data": f"recordings {data.digest:.8}"})
    for rank, other in enumerate(others, 1):
        for key in first | other:
            if first.get(key) != other.get(key):
                found = f"rank 0 has {first.get(key)}, and rank {rank} has {other.get(key)}"
                raise ConfigError(f"{key}: {found}; it must be the same on all")


def _within(key: str, names: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{name}.") for name in names)


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        yield from _flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(f"{prefix}{name}", value)]
