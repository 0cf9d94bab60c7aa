"""`monolith-torch COMMAND [Hydra overrides]`."""

import inspect
import os
import sys
import tempfile
import threading
from collections.abc import Sequence
from importlib import import_module, metadata
from importlib.resources import files
from types import ModuleType
from typing import Any, get_type_hints

import hydra
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException
from yaml import YAMLError

from monolith_torch.cli import process
from monolith_torch.cli.arguments import for_hydra
from monolith_torch.cli.messages import one_line, show_logs
from monolith_torch.cli.sweep import Sweep
from monolith_torch.errors import InputError, MissingExtraError
from monolith_torch.signals import INTERRUPTED, interrupted_by_signals

_STREAM_COMMANDS = {
    "join": "Join features and actions into labelled examples",
    "dump": "Copy a topic of examples into Parquet files",
    "simulate": "Play a data set as traffic, into two topics or files",
    "flink": "Write the join as a PyFlink job",
    "live": "Run the whole loop on this machine, with simulated users",
}
COMMANDS = {
    "train": "Train a model on files, on a Kafka topic, or on both",
    "predict": "Score a file with a trained model",
    "recommend": "The best items for each row of a file, from a retrieval model",
    "evaluate": "Score trained models on a file that has the labels, side by side",
    "export": "Write embeddings as Parquet, or a ranking model as ONNX",
    "serve": "Answer predictions over HTTP, following a run as it learns",
    "inspect": "Describe a data file, or a run and its versions",
    "rollback": "Take a run's servers and its trainer back to an earlier version",
    "promote": "End a hold, and serve a run's newest model",
    "experiment": "Repeat one of the paper's experiments, or compare variants of your own",
    **_STREAM_COMMANDS,
    "encode": "Count features, index them, and write the samples as numbers",
}

_CONFIGS = "monolith_torch.configs"

_USER_ERRORS = (
    InputError,
    MissingExtraError,
    FloatingPointError,
    OSError,
    HydraException,
    OmegaConfBaseException,
    YAMLError,
)


class _PastHydra(BaseException):
    """Carries a job's error. Hydra would print all the overrides with it, passwords included."""


class _UsersConfigsFirst(SearchPathPlugin):
    """A file in --config-dir wins over ours of its name, so no new built-in model takes a user's place."""

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        # Hydra puts that folder just before the first source of this name.
        search_path.prepend("schema", "structured://", SearchPathQuery(provider="main"))


def main(arguments: Sequence[str] | None = None) -> None:
    """Without `arguments`, the command is all that this process does."""
    status = _status_of(sys.argv[1:] if arguments is None else arguments)
    if arguments is None:
        process.end_quickly(status)
    if status:
        sys.exit(status)


def _status_of(arguments: Sequence[str]) -> int:
    name, *rest = arguments or ["--help"]
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(metadata.version("monolith-torch"))
    elif name not in COMMANDS:
        return _failed(f"there is no command {name!r}; there are {', '.join(COMMANDS)}")
    else:
        process.prepare()
        wants_traceback = os.environ.get("HYDRA_FULL_ERROR") == "1"
        try:
            with interrupted_by_signals(threading.Event()):
                _run(name, rest)
        except KeyboardInterrupt:
            return INTERRUPTED
        except _USER_ERRORS as error:
            if wants_traceback:
                raise
            return _failed(one_line(error))
    return 0


def config_class(name: str) -> Any:
    """The dataclass with the keys of a command: what its `run` takes."""
    return get_type_hints(_command(name).run)["config"]


def _command(name: str) -> ModuleType:
    folder = "commands.streams" if name in _STREAM_COMMANDS else "commands"
    return import_module(f"{__package__}.{folder}.{name}")


def _run(name: str, arguments: Sequence[str]) -> None:
    command = _command(name)
    has_groups = (files(_CONFIGS) / f"{name}.yaml").is_file()
    ConfigStore.instance().store(f"{name}_keys" if has_groups else name, config_class(name))
    # Where the groups are in sight, Hydra takes a key such as export's `table` for one of them.
    configs = _CONFIGS if has_groups else None
    sweep = Sweep()

    def job(config: DictConfig) -> float | None:
        show_logs()
        try:
            trial = command.run(_to_object(name, config))
            return None if trial is None else sweep.record(trial)
        except Exception as error:
            raise _PastHydra(error) from None

    os.environ["HYDRA_FULL_ERROR"] = "1"  # so that Hydra raises errors, and does not print them
    sys.path.append(os.getcwd())  # for a model of the user's own, as `python -m` does
    try:
        if any(each.startswith("-") or "hydra" in each for each in arguments):
            Plugins.instance().register(_UsersConfigsFirst)
            with tempfile.TemporaryDirectory() as scratch:
                settings = _hydra_settings(name, command, scratch)
                sys.argv = [f"monolith-torch {name}", *for_hydra(arguments, settings)]
                hydra.main(configs and f"pkg://{configs}", name, version_base="1.3")(job)()
            sweep.check()
        else:
            # Hydra's own command line composes the config twice, and writes it to files.
            initialize: Any = hydra.initialize_config_module if configs else hydra.initialize
            with initialize(configs, version_base="1.3"):
                config = hydra.compose(name, for_hydra(arguments, {}))
            job(config)
    except _PastHydra as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    except (InputError, OmegaConfBaseException):
        raise
    except ValueError as error:  # from Hydra or a sweeper, since a job's errors are carried past them
        raise InputError(f"the keys cannot be used: {error}") from error
    finally:
        sweep.report()


def _to_object(name: str, config: DictConfig) -> Any:
    try:
        return OmegaConf.to_object(config)
    except MissingMandatoryValue as error:
        raise InputError(f"{name} needs {error.full_key}=...") from None


def _hydra_settings(name: str, command: ModuleType, scratch: str) -> dict[str, str]:
    """Hydra leaves no files, and logging to us."""

    def keys(*, _root_: DictConfig) -> str:
        from monolith_torch.cli.help import described

        return described(_root_, config_class(name)).replace("$", "$$")

    OmegaConf.register_new_resolver("monolith_keys", keys, replace=True)
    text = inspect.getdoc(command) or COMMANDS[name]
    groups = "Choose from (group=option):\n\n$APP_CONFIG_GROUPS\n" if name in ("train", "experiment") else ""
    return {
        "hydra.run.dir": scratch,
        "hydra.sweep.dir": scratch,
        "hydra/job_logging": "none",
        "hydra/hydra_logging": "none",
        "hydra.help.template": f"{text}\n\n{groups}Keys (key=value):\n\n${{monolith_keys:}}\n\n"
        "For --multirun, --config-dir and Hydra's other flags, see --hydra-help.",
    }


def _usage() -> str:
    commands = "\n".join(f"  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return f"usage: monolith-torch COMMAND [key=value ...]\n\n{commands}\n\nCOMMAND --help explains its keys."


def _failed(message: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    return 1
