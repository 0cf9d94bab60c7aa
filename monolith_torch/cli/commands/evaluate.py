"""Score saved runs on a file that has the labels: side by side, and beside the best constant. No run changes.

monolith-torch evaluate run_dir=runs/a input=new.csv output=figures.json
monolith-torch evaluate 'run_dir=[runs/a,runs/b]' input=new.csv by=country 'metrics=[pr_auc]'
monolith-torch evaluate run_dir=runs/a input=new.csv importance=true
"""

import json
import logging
from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING

from monolith_torch.cli.sections.data import DialectConfig
from monolith_torch.cli.settings import Section
from monolith_torch.cli.summary import comparison_table, importance_table
from monolith_torch.errors import InputError

logger = logging.getLogger(__name__)


@dataclass
class EvaluateConfig(Section, of="serving/comparison.py:compare", but=["run_dirs", "path"]):
    """The keys of `evaluate`.

    Attributes:
        run_dir: The folder or URL of a run, or a list of them.
        input: The file, folder or glob to score. It needs the features' columns and the labels.
        output: A `.json` file for the results, which are printed in any case.
    """

    run_dir: Any = MISSING
    input: str = MISSING
    output: str | None = None
    data: DialectConfig = field(default_factory=DialectConfig)


def run(config: EvaluateConfig) -> None:
    from monolith_torch.data.formats.outputs import whole_file
    from monolith_torch.serving.comparison import compare
    from monolith_torch.serving.unknown_ids import in_words

    run_dirs = list(map(str, config.run_dir if isinstance(config.run_dir, list) else [config.run_dir]))
    if config.output is not None:
        _check_output(config.output, config.input, run_dirs)
    report = compare(run_dirs, config.input, **config.arguments(), **config.data.options())
    print(comparison_table(report))
    for name, features in report.get("importance", {}).items():
        print("", importance_table(name, features), sep="\n")
    for name, shares in report["unknown_ids"].items():
        if shares:
            logger.info("Unknown ids in %s: %s", name, in_words(shares))
    if config.output is not None:
        with whole_file(config.output) as file:
            file.write(json.dumps(report, indent=2, ensure_ascii=False).encode() + b"\n")
        print(f"Written to {config.output}")


def _check_output(output: str, source: str, run_dirs: list[str]) -> None:
    from monolith_torch.io import StoragePath

    if not output.lower().endswith(".json"):
        raise InputError(f"output={output}: the metrics are written as JSON, so the name must end in .json")
    taken = [StoragePath(source), *(StoragePath(run_dir) / "metrics.json" for run_dir in run_dirs)]
    if StoragePath(output).url in [path.url for path in taken]:
        raise InputError(f"output={output} would replace the input or a run's own file: name another")
