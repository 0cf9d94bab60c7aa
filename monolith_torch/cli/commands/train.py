"""Train a model, and leave it in run_dir with its metrics.

monolith-torch train data=movielens data.path=ml-1m.zip schedule=replay run_dir=runs/a
monolith-torch train data.path=log.csv 'data.labels=[click]' 'data.ids=[user,item]' run_dir=runs/b
"""

import dataclasses
import functools
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import MISSING, OmegaConf

from monolith_torch.cli.messages import show_logs
from monolith_torch.cli.sections.cluster import ClusterConfig, Worker, run_workers
from monolith_torch.cli.sections.data import DataConfig
from monolith_torch.cli.sections.loss import build_loss
from monolith_torch.cli.sections.model import TableOptions, build_model
from monolith_torch.cli.sections.schedule import ScheduleConfig
from monolith_torch.cli.settings import Section
from monolith_torch.cli.summary import summarize
from monolith_torch.cli.sweep import Score, Trial, is_multirun, is_search, job_folder, scorer, search_sign
from monolith_torch.errors import DivergedError, InputError, RolledBackError, first_line
from monolith_torch.ps.launch import torchrun
from monolith_torch.signals import interrupted_by_signals

logger = logging.getLogger(__name__)


@dataclass
class OptimizerConfig:
    """Each part has a `name` and that optimizer's arguments.

    Attributes:
        rows: The optimizer of the embeddings, as in `optimizer.rows.lr=0.02`. Its `name` is `adagrad`,
            `rowwise_adagrad`, `adam`, `ftrl` or `sgd`.
        linear: The optimizer of the ids' first-order weights, if it differs from that of the embeddings.
        dense: The optimizer of all other weights. Its `name` is `adam`, `adamw`, `adagrad` or `sgd`.
        groups: An optimizer for each table `group`, as in `optimizer.groups.NAME.lr=0.01`.
    """

    rows: dict[str, Any] = field(default_factory=dict)
    linear: dict[str, Any] = field(default_factory=dict)
    dense: dict[str, Any] = field(default_factory=dict)
    groups: dict[str, Any] = field(default_factory=dict)


@dataclass
class TrainConfig(Section, of="training/trainer.py:Trainer", but=["model", "features", "group", "stop"]):
    """The trainer's options, and what the command adds to them.

    Attributes:
        loss: A loss in place of each task's own, as in `loss=torch.nn.HuberLoss` or `loss.LABEL=module.name`.
        metrics: Metrics to report besides the default ones, by name or class, as in `[pr_auc,r2]`.
        callbacks: Callback classes by their import paths, or as `{_target_: ..., ARGUMENT: ...}`.
        seed: The random seed of the split, the shuffles, the tables and torch.
        items: A file of items and their features, which adds them to a retrieval model's catalogue.
        objective: The metric by which the trials of a `--multirun` are compared, as `auc` or `LABEL/METRIC`.
            The default is the metric that early stopping follows.
        kafka: Settings for the kafka-python client, as in `kafka.security_protocol=SASL_SSL`.
    """

    run_dir: str = MISSING
    device: str = "cpu"
    items: str | None = None
    objective: str | None = None
    data: DataConfig = field(default_factory=DataConfig)
    model: dict[str, Any] = field(default_factory=dict)
    table: TableOptions = field(default_factory=TableOptions)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    kafka: dict[str, Any] = field(default_factory=dict)


class Outcome(NamedTuple):
    metrics: dict[str, Any]
    is_finished: bool  # false if a schedule with an end was stopped before it
    is_replacing: bool  # whether the run that is to be overwritten still stands
    score: Score


def run(config: TrainConfig) -> Trial | None:
    _check(config)
    folder, config.run_dir = config.run_dir, job_folder(config.run_dir)
    if is_multirun():
        logger.info("Trial %d", HydraConfig.get().job.num)
    if not is_search():
        score = _run_job(config)
        return Trial(folder, score) if is_multirun() else None
    search_sign()  # a bad direction is refused before any training
    try:
        score = _run_job(config)
    except DivergedError as error:
        logger.warning("This trial counts as the worst: %s", error)
        return Trial(folder, Score())
    if not score.figures:
        raise InputError("a search needs a metric to compare its trials by: set schedule.validation=0.1")
    if HydraConfig.get().job.num == 0 and next(iter(score.figures)).startswith("test/"):
        logger.warning(
            "Trials are compared on the test rows, which biases them. Set schedule.validation=0.1."
        )
    return Trial(folder, score)


def _run_job(config: TrainConfig) -> Score:
    earlier_snapshot = 0
    if not config.resume:
        from monolith_torch.checkpoint.run_folder import RunFolder

        folder = RunFolder(config.run_dir)
        if config.cluster.launcher != "torchrun":
            folder.open(resume=False, overwrite=config.overwrite)  # a refusal comes before any data is read
        earlier_snapshot = folder.last_snapshot
    if (outcome := run_workers(functools.partial(work, config, earlier_snapshot), config.cluster)) is None:
        return Score()
    print(summarize(outcome.metrics))
    if not outcome.metrics["examples"]:
        logger.warning("Nothing was trained on, so no model is saved in %s.", config.run_dir)
    elif outcome.is_replacing:
        logger.warning("Stopped early, so the old run is kept. To continue the new one, set resume=true.")
    else:
        print(f"Saved in {config.run_dir}")
        if not outcome.is_finished:
            logger.warning("Stopped before the end. To continue, run the same command with resume=true.")
    if not outcome.is_finished:
        raise KeyboardInterrupt
    return outcome.score


def work(config: TrainConfig, earlier_snapshot: int, worker: Worker) -> Outcome:
    """One worker's part. Snapshots up to the number `earlier_snapshot` are those of another run."""
    with interrupted_by_signals(worker.stop):
        while True:
            with suppress(RolledBackError):
                return _train(config, earlier_snapshot, worker)
            vars(config).update(resume=True, overwrite=False)


def _train(config: TrainConfig, earlier_snapshot: int, worker: Worker) -> Outcome:
    import torch

    from monolith_torch.checkpoint.run_folder import RunFolder
    from monolith_torch.nn.devices import take_gpu
    from monolith_torch.nn.model_tables import attach
    from monolith_torch.training.trainer import Trainer

    rank = 0 if worker.group is None else worker.group.rank()
    show_logs(logging.ERROR if rank else logging.INFO)
    take_gpu(config.device, worker.local_rank)
    has_own_snapshot = RunFolder(config.run_dir).last_snapshot > earlier_snapshot
    resume = (worker.is_restart and (has_own_snapshot or not config.overwrite)) or config.resume
    is_resumed = resume is True and has_own_snapshot
    features, follow = config.schedule.plan(config.data, config.kafka, config.seed, is_resumed=is_resumed)
    torch.manual_seed(config.seed)
    model = build_model(config.model, config.table, features, config.seed)
    torch.manual_seed(config.seed + rank)
    if worker.store is not None:
        attach(model, worker.store, move_rows=False)
    options: dict[str, Any] = config.arguments() | {
        "optimizer": dataclasses.asdict(config.optimizer),
        "loss": build_loss(config.loss),
        "callbacks": _built(config.callbacks) + _item_list(model, config),
        "resume": resume,
        "overwrite": config.overwrite and not resume,
    }
    trainer = Trainer(model, features=features, group=worker.group, stop=worker.stop, **options)
    assert trainer._checkpoints is not None
    folder = trainer._checkpoints.folder
    # Kafka's settings may hold a password.
    folder.settings = OmegaConf.to_yaml(dataclasses.replace(config, kafka={})).encode()
    score = scorer(trainer._state.evaluation(), config.objective, config.schedule.monitor)
    if rank == 0:
        worker.mark_begun()
    is_finished, metrics = follow(trainer), trainer.metrics
    return Outcome(metrics, is_finished, folder.is_replacing, score(metrics))


def _item_list(model: Any, config: TrainConfig) -> list[Any]:
    """The callback for `items`, whose numbers are written as the data's are."""
    from monolith_torch.data.formats.text.plain_copy import EncodingError
    from monolith_torch.data.inputs import read_examples
    from monolith_torch.training.callbacks.item_list import ItemList

    if config.items is None:
        return []
    if not (getattr(model, "is_retrieval", False) and model.sides.item_features):
        raise InputError("items= needs a retrieval model with item_features, such as model=two_tower")
    options = {
        key: own for key in ("decimal", "thousands", "units", "missing") if (own := getattr(config.data, key))
    }
    read = functools.partial(read_examples, config.items, model.features.item_side, kind="files", **options)
    try:
        return [ItemList(read())]
    except EncodingError:  # tried second, since most encodings would take UTF-8 without complaint
        return [ItemList(read(encoding=config.data.encoding))]


def _built(callbacks: Any) -> list[Any]:
    """From a `_target_` with its arguments, or from the name of a class that needs none."""
    listed = callbacks if isinstance(callbacks, list) else [callbacks]
    try:
        return [instantiate({"_target_": e} if isinstance(e, str) else e, _convert_="all") for e in listed]
    except InstantiationException as error:
        raise InputError(f"a callback cannot be built: {first_line(error.__cause__ or error)}") from error


def _check(config: TrainConfig) -> None:
    if not config.run_dir:
        raise InputError("train needs run_dir=...")
    if config.resume and config.overwrite:
        raise InputError("say either resume or overwrite, not both")
    if config.cluster.launcher == "torchrun" and torchrun.restarts_afresh() and config.resume is not True:
        raise InputError(
            "with --max-restarts, torchrun may start this command again, so it needs resume=true"
        )
    if not 0 <= config.seed < 2**62:
        raise InputError(f"seed={config.seed} must be from 0 to 2^62")
    if config.threads is not None and config.threads < 1:
        raise InputError(f"threads={config.threads} must be at least 1")
