"""A dump and its topic hold the same records, and a run must train on each from only one of them."""

from collections.abc import Iterable

from monolith_torch.data.blocks import Blocks
from monolith_torch.data.formats.parquet import RowGroup
from monolith_torch.data.kafka_dump import DATA_FILE, Manifests
from monolith_torch.data.source import Position
from monolith_torch.errors import InputError


def refuse_streamed(source: Blocks, spans: Iterable[range], streamed: Position) -> None:
    """Raise for a dump's files whose records were read from the topic. Rows have no offsets to skip by."""
    earliest: dict[str, tuple[int, str]] = {}
    for block in (next(source.windows(span)).block for span in spans):
        path = block.file.location if isinstance(block, RowGroup) else None
        if path and (found := DATA_FILE.fullmatch(f"{path.parent.name}/{path.name}")):
            root, commit = path.parent.parent.url, (int(found["number"]), block.origin)
            earliest[root] = min(commit, earliest.get(root, commit))
    for root, (number, name) in earliest.items():
        if (manifests := Manifests(root)).latest() < number:
            continue
        manifest, start = manifests.read(number), manifests.read(number - 1)["position"] if number > 1 else {}
        own = {key: offset for key, offset in streamed.items() if key.startswith(f"{manifest['topic']}/")}
        if any(offset > start.get(key, 0) for key, offset in own.items()):
            raise InputError(
                f"{name} holds records that the run has trained on from the topic {manifest['topic']}. "
                "Continue with the topic, or set resume=model to train on the whole dump"
            )
