"""The best k items for each row of a file, from a retrieval model's catalogue.

monolith-torch recommend run_dir=runs/a input=users.csv k=10 exclude=purchases.csv output=top.csv
monolith-torch recommend run_dir=runs/a input=items.csv similar=true output=similar.csv
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.sections.data import DialectConfig
from monolith_torch.cli.settings import LOAD, Section
from monolith_torch.errors import InputError

logger = logging.getLogger(__name__)

_RESULTS_AT_ONCE = 1 << 20


@dataclass
class RecommendConfig(Section, of=LOAD, but=["model", "follow", "poll_every"]):
    """The keys of `recommend`.

    Attributes:
        input: A file with a query in each row, such as a column of users. With `similar`, it lists items.
        output: The file to write. Its suffix chooses CSV, TSV, JSON Lines or Parquet.
        k: How many items each query gets.
        exclude: A log of users and items, such as the training data. No user is recommended their own items.
        allowed: A file with a column of items. No others are recommended.
        similar: Whether to find the items that are most like each item of the input.
    """

    input: str = MISSING
    output: str = MISSING
    k: int = 10
    exclude: str | None = None
    allowed: str | None = None
    similar: bool = False
    data: DialectConfig = field(default_factory=DialectConfig)


def run(config: RecommendConfig) -> None:
    import pyarrow as pa

    from monolith_torch.data.formats.outputs import write_tables
    from monolith_torch.data.inputs import read_examples, read_inputs
    from monolith_torch.features import Features, Ragged
    from monolith_torch.metrics.top_k import check_k
    from monolith_torch.retrieval.seen import SeenItems, pair_features
    from monolith_torch.serving.load import load
    from monolith_torch.serving.unknown_ids import in_words
    from monolith_torch.table.ids import distinct_ids

    check_k(config.k)
    if config.similar and (config.exclude or config.ranker):
        raise InputError("similar=true involves no user, so it takes neither exclude nor ranker")
    predictor = load(**config.arguments())
    recommender, features = predictor.recommender, predictor.features
    name, options = recommender.model.sides.item, {"kind": predictor.data_kind, **config.data.options()}
    item = Features([spec for spec in features.ids if spec.name == name], id_rules=features.id_rules)
    seen = allowed = None
    if config.exclude:
        seen = SeenItems.rows_in(read_examples(config.exclude, pair_features(features), **options), features)
    if config.allowed:
        blocks = read_inputs(config.allowed, item, **options)
        allowed = distinct_ids([Ragged.from_arrow(encoded[name]).ids for *_, encoded in blocks])

    def results() -> Iterator[Any]:
        before, size = 0, max(1, _RESULTS_AT_ONCE // config.k)
        for _, block, encoded in read_inputs(
            config.input, item if config.similar else recommender.features, **options
        ):
            for start in range(0, len(block), size):
                raw = block.slice(start, size)
                if config.similar:
                    found = recommender.similar(
                        Ragged.from_arrow(encoded[name][start:][:size]), config.k, None, allowed
                    )
                else:
                    found = recommender.for_queries([raw], config.k, seen, allowed)
                numbers = found["query"].to_numpy()
                asked = dict(
                    zip(["similar_to"] if config.similar else raw.column_names, raw.columns, strict=True)
                )
                columns = {"query": numbers + before}
                columns |= {
                    f"input_{key}" if key in found.column_names else key: own.take(numbers)
                    for key, own in asked.items()
                }
                yield pa.table(columns | {key: found[key] for key in found.column_names[1:]})
                before += len(raw)

    with predictor.counting_queries():
        print(f"{write_tables(config.output, results()):,} recommendations written to {config.output}")
    if predictor.unknown_ids:
        logger.info("Unknown ids: %s", in_words(predictor.unknown_ids))
