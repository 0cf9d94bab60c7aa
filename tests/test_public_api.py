"""A program written against a release keeps working, so nothing may leave `public_api.txt`.

`python -m tests.test_public_api` rewrites the file once something has been added. Of a class's members, those
in the file are public: to add one, put its dotted name on a line there first.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import monolith_torch as mt
from monolith_torch.cli.main import COMMANDS, config_class

PINNED = Path(__file__).with_name("public_api.txt")
PINNED_NAMES = {line.partition("(")[0] for line in PINNED.read_text().splitlines()}
MODULES = ["data", "encoding", "features", "models", "nn", "nn.torchrec", "optim", "ps", "streaming"]
# Users get these from calls, or import them as the manual shows.
OTHERS = {
    "data.kafka": "KafkaSource",
    "data.kafka_dump": "pin_dump",
    "nn.collection": "Embeddings",
    "nn.table_view": "TableView",
    "serving.live_predictor": "LivePredictor",
    "serving.predictor": "Predictor",
    "training.replay": "Replay",
}


def signature(function):
    found = inspect.signature(function)
    plain = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
        return
    yield name + signature(value.__init__).replace("self, ", "", 1)
    for member in dir(value):
        if f"{name}.{member}" in PINNED_NAMES:
            found = getattr(value, member)
            yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def keys(name, config):
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_section = dataclasses.is_dataclass(value)
        yield from keys(f"{name}{field.name}.", value) if is_section else [f"{name}{field.name}={value!r}"]


def surface():
    first_names = {}
    for module in [mt, *(import_module(f"monolith_torch.{name}") for name in MODULES)]:
        for name in sorted(module.__all__):
            if not inspect.ismodule(value := getattr(module, name)):
                path = f"{module.__name__}.{name}".replace("monolith_torch", "mt")
                first = first_names.setdefault(value, path)
                yield from describe(path, value) if first == path else [f"{path} is {first}"]
    for module, name in OTHERS.items():
        yield from describe(name, getattr(import_module(f"monolith_torch.{module}"), name))
    for command in COMMANDS:
        yield from keys(f"{command} ", config_class(command)())


def test_the_public_names_and_signatures_are_the_pinned_ones():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
