"""Features whose buckets are yet to be fitted."""

import dataclasses
from typing import TypeGuard

from monolith_torch.features import Features, QuantileBuckets
from monolith_torch.features.specs import Spec


def is_unfitted(spec: Spec) -> TypeGuard[QuantileBuckets]:
    return isinstance(spec, QuantileBuckets) and spec.boundaries is None


def checkable(features: Features) -> Features:
    """Give unfitted quantiles empty boundaries, so that rows can be validated before fitting."""
    if not any(map(is_unfitted, features.ids)):
        return features
    return features.replacing(
        lambda spec: dataclasses.replace(spec, boundaries=()) if is_unfitted(spec) else spec
    )
