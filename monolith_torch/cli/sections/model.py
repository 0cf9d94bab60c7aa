"""The `model` and `table` sections."""

import functools
import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monolith_torch.cli.settings import Section, checked, given
from monolith_torch.errors import InputError

if TYPE_CHECKING:
    from torch import nn

    from monolith_torch.features import Features


@dataclass
class TableOptions(
    Section, of="table/config.py:TableConfig", but=["name", "dim", "features", "segments", "seed"], unset=True
):
    """Options of `mt.TableConfig` for every table.

    Attributes:
        init: How embeddings are initialized: `normal`, `uniform`, `constant` or `zeros`.
        hashing: Makes ids share rows, as a baseline: `hash` (the hashing trick) or `qr` (quotient-remainder).
        per_feature: Options for single tables, as in `table.per_feature.user.max_rows=1000000`.
    """

    per_feature: Any = None


def build_model(
    model: Mapping[str, Any], table: TableOptions, features: "Features", seed: int
) -> "nn.Module":
    from monolith_torch.checkpoint.saved_model import ModelSpec
    from monolith_torch.models import Model
    from monolith_torch.nn.model_tables import rows_in

    arguments = dict(model)
    if not isinstance(target := arguments.pop("_target_", None), str):
        raise InputError("the model's config needs a _target_, such as my_module.MyModel")
    factory = _imported(target)
    parameters = inspect.signature(factory).parameters
    if next(iter(parameters), None) not in ("features", "args"):
        raise InputError(f"{target} must take `features` as its first argument")
    if "table" in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        # A Model's tables differ by name. Another model's may not, and one seed would start them identical.
        kind = pkgutil.resolve_name(target)
        shared = {"seed": seed} if inspect.isclass(kind) and issubclass(kind, Model) else {}
        arguments["table"] = {**shared, **(arguments.get("table") or {}), **given(table)}
    elif given(table):
        raise InputError(
            f"table.{min(given(table))} has no effect on {target}, which takes no `table` argument"
        )
    try:
        built = ModelSpec(target, checked(factory, arguments, "model", target), features).build(trust=True)
    except TypeError as error:
        raise InputError(f"{target} cannot be built from {arguments}: {error}") from error
    for rows in rows_in(built) if "table" in arguments else ():
        rows.unstored_seed = seed
    return built


def _imported(target: str) -> Any:
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"model._target_={target} cannot be imported: {error}") from error
    if not callable(found):
        raise InputError(f"model._target_={target} must be a class or a function")
    # A class's own signature may be that of its `__new__`.
    return functools.partial(found.__init__, None) if inspect.isclass(found) else found
