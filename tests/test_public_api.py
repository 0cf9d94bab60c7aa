"""`public_api.txt` pins what the manual shows. Programs that follow a release's manual keep working, so
nothing may leave it.

`python -m tests.test_public_api` rewrites the file once the manual shows more. Which class a member belongs
to cannot be read from the manual: to add one, put its dotted name on a line there first.
"""

import dataclasses
import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import monolith_torch as mt
from monolith_torch.cli.main import COMMANDS, config_class

ROOT = Path(__file__).parents[1]
PINNED = Path(__file__).with_name("public_api.txt")
PINNED_NAMES = {line.partition("(")[0] for line in PINNED.read_text().splitlines()}
IMPORTED_MODULES = ["encoding", "nn.torchrec", "streaming"]  # the rest are reached from `mt`
# Users get these from calls, so their constructors are not public, and neither are their homes.
RETURNED = {
    "data.dataset": "Dataset",
    "nn.collection": "Embeddings",
    "nn.table_view": "TableView",
    "serving.live_predictor": "LivePredictor",
    "serving.predictor": "Predictor",
    "training.replay": "Replay",
}


def code_in_the_manual():
    """Its blocks, cells and words in backticks. The architecture's page is for those who change the code."""
    pages = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.stem != "architecture")]
    texts = [page.read_text() for page in pages]
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        for cell in json.loads(notebook.read_text())["cells"]:
            source = "".join(cell["source"])
            texts.append(f"```\n{source}\n```" if cell["cell_type"] == "code" else source)
    return "\n".join(code for text in texts for _, code in re.findall(r"(```|`)(.+?)\1", text, re.DOTALL))


CODE = code_in_the_manual()
WORDS = set(re.findall(r"\w+", CODE))


def resolve(path):
    found = mt
    for part in path.split(".")[1:]:
        found = getattr(found, part) if hasattr(found, part) else import_module(f"{found.__name__}.{part}")
    return found


def exported():
    for path in ["mt", *(f"mt.{name}" for name in (*mt.__all__, *IMPORTED_MODULES))]:
        if inspect.ismodule(module := resolve(path)):
            yield from (f"{path}.{name}" for name in module.__all__)


def spelled_out():
    """What the manual imports, or reaches from `mt`. It stops at the first name that is no module."""
    for module, names in re.findall(r"from monolith_torch([\w.]*) import (\([^)]*\)|.*)", CODE):
        yield from (f"mt{module}.{name}" for name in re.findall(r"\w+", re.sub(r" as \w+|#.*", "", names)))
    for dotted in re.findall(r"(?<![\w.-])(?:mt|monolith_torch)\.([\w.]*\w)", CODE):
        path = "mt"
        for part in dotted.split("."):
            if not inspect.ismodule(resolve(path := f"{path}.{part}")):
                yield path
                break


def shown():
    """The functions and classes that the manual shows, by their public names."""
    paths = {*spelled_out(), *(path for path in exported() if path.rpartition(".")[2] in WORDS)}
    for path in sorted(paths, key=lambda path: path.rpartition(".")[::2]):
        if callable(value := resolve(path)):
            yield path, value


def returned():
    return {name: resolve(f"mt.{home}.{name}") for home, name in RETURNED.items()}


def signature(function):
    found = inspect.signature(function)
    plain = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return re.sub(r" at 0x\w+", "", str(inspect.Signature(plain)))


def members(name, cls):
    for member in dir(cls):
        if f"{name}.{member}" in PINNED_NAMES:
            found = getattr(cls, member)
            yield f"{name}.{member}{signature(found) if callable(found) else ''}"


def keys(name, config):
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        is_section = dataclasses.is_dataclass(value)
        yield from keys(f"{name}{field.name}.", value) if is_section else [f"{name}{field.name}={value!r}"]


def surface():
    first_names = {cls: name for name, cls in returned().items()}
    for name, value in shown():
        if (first := first_names.setdefault(value, name)) != name:
            yield f"{name} is {first}"
        elif inspect.isclass(value):
            yield name + signature(value.__init__).replace("self, ", "", 1)
            yield from members(name, value)
        else:
            yield name + signature(value)
    for name, cls in returned().items():
        yield from members(name, cls)
    for command in COMMANDS:  # test_docs.py checks that the manual has each key
        yield from sorted(keys(f"{command} ", config_class(command)()))


def pinned_members():
    return {found[1] for name in PINNED_NAMES if (found := re.fullmatch(r"(?:\S*\.)?[A-Z]\w*\.(\w+)", name))}


def test_the_file_has_the_names_and_signatures_that_the_manual_shows():
    assert list(surface()) == PINNED.read_text().splitlines()


def test_the_manual_shows_every_pinned_member():
    assert pinned_members() - WORDS == set()


def test_every_method_of_ours_that_the_manual_calls_or_overrides_is_pinned():
    classes = [value for _, value in [*shown(), *returned().items()] if inspect.isclass(value)]
    own = [base for cls in classes for base in cls.__mro__ if base.__module__.startswith("monolith_torch")]
    methods = {
        name for base in own for name, _ in inspect.getmembers(base, inspect.isroutine) if name in vars(base)
    }
    called = set(re.findall(r"(?:\.|def |^)([a-z]\w*)\(", CODE, re.MULTILINE))
    assert (called & methods) - pinned_members() == set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
