"""Attention over a history straight from a lookup's distinct rows, with no tensor of all its events.

`fields` is a tuple: for each field its first bag, its table's first row and its mode, and then the lookup's
`bag_offsets` and `inverse`, as in `pooling.py`. A field has a bag for each place of each example, and an
event is the sum of its fields. `events`, [length, dim], and `has`, [length], are scratch for one example.
Queries and interests are [examples, heads, dim].
"""

from typing import Any

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel
from monolith_torch.kernels.intrinsics.simd import SIMD_WIDTH, load, splat, store, total
from monolith_torch.kernels.pooling import members_of


@inlined
def _are_single(offsets: np.ndarray, first: int, length: int) -> bool:
    others = 0
    for place in range(np.uint64(first), np.uint64(length)):
        others |= offsets[place + np.uint64(1)] - offsets[place] - 1
    return others == 0


@inlined
def _gather(fields: Any, example: int, rows: np.ndarray, events: np.ndarray, has: np.ndarray) -> int:
    """Fill in the example's events. Returns the first place that has one."""
    bags, bases, modes, bag_offsets, inverse = fields
    (length, dim), count = events.shape, len(bags)
    first = length
    for field in range(count):
        own = bag_offsets[bags[field] + example * length :]
        place = 0
        while place < first and own[place + 1] == own[0]:
            place += 1
        first = place
    has[first:], events.reshape(-1)[first * dim :] = False, 0
    for field in range(count):
        own_rows, mode, own = (
            rows[bases[field] :],
            modes[field],
            bag_offsets[bags[field] + example * length :],
        )
        if _are_single(own, first, length):
            has[first:], members = True, inverse[own[first] : own[length]]
            for start in range(0, dim, SIMD_WIDTH):
                for at in range(np.uint64(len(members))):
                    event = events[np.uint64(first) + at]
                    store(event, start, load(event, start) + load(own_rows[np.uint32(members[at])], start))
            continue
        for place in range(np.uint64(first), np.uint64(length)):
            begin, end, scale = members_of(own, place, mode)
            has[place] |= end > begin
            for start in range(0, dim, SIMD_WIDTH):
                summed = splat(0.0)
                for member in range(begin, end):
                    summed = summed + load(own_rows[np.uint32(inverse[member])], start)
                store(events[place], start, load(events[place], start) + summed * scale)
    return first


@inlined
def _scatter(fields: Any, example: int, first: int, events: np.ndarray, rows: np.ndarray) -> None:
    """The way back of `_gather`."""
    bags, bases, modes, bag_offsets, inverse = fields
    (length, dim), count = events.shape, len(bags)
    for field in range(count):
        own_rows, mode, own = (
            rows[bases[field] :],
            modes[field],
            bag_offsets[bags[field] + example * length :],
        )
        if _are_single(own, first, length):
            members = inverse[own[first] : own[length]]
            for start in range(0, dim, SIMD_WIDTH):
                for at in range(np.uint64(len(members))):
                    row = own_rows[np.uint32(members[at])]
                    store(row, start, load(row, start) + load(events[np.uint64(first) + at], start))
            continue
        for place in range(np.uint64(first), np.uint64(length)):
            begin, end, scale = members_of(own, place, mode)
            for start in range(0, dim, SIMD_WIDTH):
                gradient = load(events[place], start) * scale
                for member in range(begin, end):
                    row = own_rows[np.uint32(inverse[member])]
                    store(row, start, load(row, start) + gradient)


@inlined
def _dot(left: np.ndarray, right: np.ndarray) -> np.float32:
    summed = splat(0.0)
    for start in range(0, len(left), SIMD_WIDTH):
        summed = summed + load(left, start) * load(right, start)
    return total(summed)


@inlined
def _mix(weights: np.ndarray, first: int, events: np.ndarray, into: np.ndarray) -> None:
    for start in range(0, len(into), SIMD_WIDTH):
        summed = splat(0.0)
        for place in range(np.uint64(first), np.uint64(len(weights))):
            summed = summed + load(events[place], start) * weights[place]
        store(into, start, summed)


@kernel
def forward(
    fields: Any,
    rows: np.ndarray,
    queries: np.ndarray,
    places: np.ndarray,
    scratch: Any,
    weights: np.ndarray,
    interests: np.ndarray,
) -> None:
    """`weights`, [examples, heads, length], are a softmax that has one more entry, of score 0."""
    events, has = scratch
    for example in range(len(queries)):
        first = _gather(fields, example, rows, events, has)
        for head in range(len(places)):
            own, query, most = weights[example, head], queries[example, head], np.float32(0)
            own[:first] = 0
            for place in range(np.uint64(first), np.uint64(len(own))):
                own[place] = _dot(query, events[place]) + places[head, place] if has[place] else -np.inf
                most = max(most, own[place])
            summed = np.exp(-most)
            for place in range(np.uint64(first), np.uint64(len(own))):
                own[place] = np.exp(own[place] - most)
                summed += own[place]
            for place in range(np.uint64(first), np.uint64(len(own))):
                own[place] /= summed
            _mix(own, first, events, interests[example, head])


@kernel
def backward(
    fields: Any,
    rows: np.ndarray,
    saved: Any,
    scratch: Any,
    of_interests: np.ndarray,
    of_scores: np.ndarray,
    of_queries: np.ndarray,
    of_rows: np.ndarray,
) -> None:
    """`of_scores` has the shape of the weights. `of_rows` is added to."""
    (queries, weights, interests), (events, has) = saved, scratch
    length, dim = events.shape
    for example in range(len(queries)):
        first = _gather(fields, example, rows, events, has)
        shares, slopes = weights[example], of_scores[example]
        for head in range(queries.shape[1]):
            given = of_interests[example, head]
            mean = _dot(given, interests[example, head])
            slopes[head, :first] = 0
            for place in range(np.uint64(first), np.uint64(length)):
                slopes[head, place] = shares[head, place] * (_dot(given, events[place]) - mean)
            _mix(slopes[head], first, events, of_queries[example, head])
        # The events have served, and their gradients take their place.
        for start in range(0, dim, SIMD_WIDTH):
            for head in range(queries.shape[1]):
                by_share, by_slope = (
                    load(of_interests[example, head], start),
                    load(queries[example, head], start),
                )
                for place in range(np.uint64(first), np.uint64(length)):
                    gradient = by_share * shares[head, place] + by_slope * slopes[head, place]
                    if head:
                        gradient = gradient + load(events[place], start)
                    store(events[place], start, gradient)
        _scatter(fields, example, first, events, of_rows)
