"""One optimizer for a whole model, from settings or from the user's own."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from monolith_torch import optim
from monolith_torch.checkpoint.saved_model import original
from monolith_torch.errors import InputError
from monolith_torch.models import Model
from monolith_torch.nn.model_tables import dense_parameters, sparse_parameters
from monolith_torch.nn.row_parameter import RowParameter
from monolith_torch.table.names import uncompiled

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | Mapping[str, Any] | None

_Kinds = Mapping[str, Callable[..., torch.optim.Optimizer]]
_ROWS: _Kinds = {
    "adagrad": optim.Adagrad,
    "rowwise_adagrad": optim.RowWiseAdagrad,
    "sgd": optim.SGD,
    "adam": optim.Adam,
    "ftrl": optim.FTRL,
}
_DENSE: _Kinds = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}
_ROW_DEFAULTS = {"name": "adagrad"}
_DENSE_DEFAULTS = {"name": "adam", "fused": True}


def combine(model: nn.Module, given: Optimizers, loss_scale: float = 1) -> optim.Combined:
    """Settings have the keys "rows", "linear" and "dense", each with a `name` and its arguments.

    "groups" holds the same for each group of tables that is to differ. `loss_scale` is what the sum
    of the examples' losses is multiplied by.
    """
    if given is None or isinstance(given, Mapping):
        return optim.Combined(*_from_settings(model, given or {}, _defaults_of(model), loss_scale))
    parts = [given] if isinstance(given, torch.optim.Optimizer) else given
    combined = optim.Combined(*(each for part in parts for each in getattr(part, "optimizers", [part])))
    covered = {parameter for group in combined.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter not in covered:
            raise InputError(
                f"no optimizer has the parameter {name}: pass one for mt.sparse_parameters(model) and one "
                "for mt.dense_parameters(model), or freeze it with requires_grad_(False)"
            )
    return combined


def use_plain_rates(combined: optim.Combined, model: nn.Module, given: Optimizers) -> None:
    """Undo the model's default learning rates, which runs of format 1 were not trained with."""
    if given is None or isinstance(given, Mapping):
        defaults = {"linear": {**own, "lr": 0.1}} if (own := _defaults_of(model).get("linear")) else {}
        plain = optim.Combined(*_from_settings(model, given or {}, defaults, 1))
        for group, plain_group in zip(combined.param_groups, plain.param_groups, strict=True):
            group.update(plain_group)


def load_state(optimizer: torch.optim.Optimizer, state: Mapping[int, Any]) -> None:
    """Each parameter's state goes to that parameter's device. The settings stay as they are."""
    groups = optimizer.param_groups
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    optimizer.param_groups = groups  # loading makes copies, which a `Combined` around it would not reach


def parameter_names(model: nn.Module) -> dict[torch.Tensor, str]:
    return {parameter: uncompiled(name) for name, parameter in model.named_parameters()}


def _from_settings(
    model: nn.Module, settings: Mapping[str, Any], defaults: Mapping[str, Any], loss_scale: float
) -> list[torch.optim.Optimizer]:
    if unknown := settings.keys() - {"rows", "linear", "dense", "groups"}:
        raise InputError(
            f"the optimizer's settings are rows, linear, dense and groups, not {unknown.pop()!r}"
        )
    for_rows = _ROW_DEFAULTS | _given(settings, "rows")
    for_dense = _DENSE_DEFAULTS | _given(settings, "dense")
    for_linear = _over(defaults.get("linear", for_rows), _given(settings, "linear"))
    for_vectors = _by_default(defaults.get("rows"), for_rows, loss_scale)
    groups = _given(settings, "groups")
    rows = [p for p in model.parameters() if isinstance(p, RowParameter) and p.group not in groups]
    plans = [
        *(
            (
                f"groups.{name}",
                _ROWS,
                _over(for_rows, _given(groups, name)),
                sparse_parameters(model, group=name),
            )
            for name in groups
        ),
        ("rows", _ROWS, for_vectors, [p for p in rows if p.segment != "linear"]),
        ("linear", _ROWS, for_linear, [p for p in rows if p.segment == "linear"]),
        ("dense", _DENSE, _by_default(defaults.get("dense"), for_dense, loss_scale), dense_parameters(model)),
    ]
    built = [_build(*plan) for plan in plans if plan[-1]]
    if not built:
        raise InputError(f"{type(model).__name__} has no parameters to train")
    return built


def _defaults_of(model: nn.Module) -> Mapping[str, Any]:
    if isinstance(own := original(model), Model):
        return own._default_optimizers()
    return getattr(model, "optimizer_defaults", {})


def _by_default(default: Mapping[str, Any] | None, own: dict[str, Any], loss_scale: float) -> dict[str, Any]:
    """Apply a model's defaults, unless the user set `lr`: they are tuned for the model's own rate."""
    if default is None or "lr" in own:
        return own
    key = "initial_accumulator_value"
    return _over({**default, key: default[key] * loss_scale**2} if key in default else default, own)


def _over(base: Mapping[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Merge `own` over `base`, unless it names another optimizer."""
    return {**base, **own} if own.get("name") in (None, base["name"]) else own


def _given(settings: Mapping[str, Any], part: str) -> dict[str, Any]:
    if not isinstance(own := settings.get(part) or {}, Mapping):
        raise InputError(f"optimizer.{part} holds settings such as {{name: adam, lr: 0.01}}, not {own!r}")
    return {key: value for key, value in own.items() if value is not None}


def _build(part: str, kinds: _Kinds, settings: Mapping[str, Any], parameters: Any) -> torch.optim.Optimizer:
    arguments = dict(settings)
    if (name := arguments.pop("name")) not in list(kinds):
        raise InputError(f"optimizer.{part}.name={name} must be one of {', '.join(kinds)}")
    known = list(inspect.signature(kinds[name]).parameters)[1:]
    if unknown := arguments.keys() - set(known):
        raise InputError(
            f"optimizer.{part}: {name} has no setting {unknown.pop()!r}; there are {', '.join(known)}"
        )
    try:
        return kinds[name](parameters, **arguments)
    except (TypeError, ValueError) as error:
        raise InputError(f"optimizer.{part}={settings}: {error}") from None
