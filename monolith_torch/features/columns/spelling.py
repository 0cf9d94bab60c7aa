"""Normalizing text, so that an id is the same however it was typed or saved."""

import unicodedata
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.features.columns.values import as_text, changed_where, may_hold, to_mask

_DECOMPOSED = r"[\p{M}\x{1161}-\x{11c2}]"  # accents, and the parts of a Korean syllable
# What web pages, word processors and phones put in place of what was typed.
_TYPESET = {"[\u00a0\u202f]": " ", "[\u2018\u2019]": "'", "[\u201c\u201d]": '"', "[\u2013\u2014]": "-"}
_UNUSUAL = "|".join([_DECOMPOSED, *_TYPESET])


def tidied(values: pa.Array) -> pa.Array:
    """Trim white space, replace typographic punctuation with ASCII, and compose accents (NFC)."""
    if not may_hold(values, " "):
        return values
    try:
        text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
    except pa.ArrowInvalid:  # some are bytes, and each must get the result that it would alone
        is_valid = to_mask(pc.match_substring_regex(as_text(values), r"(?s)\A.*\z"))
        own = tidied(values.filter(is_valid)).cast(values.type) if not is_valid.all() else values
        return pc.replace_with_mask(values, is_valid, own)
    if not may_hold(text, "\0") or not pc.match_substring_regex(text, _UNUSUAL).true_count:
        return text
    for pattern, plain in _TYPESET.items():
        text = pc.replace_substring_regex(text, pattern, plain)
    # Arrow's own `utf8_normalize` takes text apart, and does not join it again.
    is_split = pc.match_substring_regex(text, _DECOMPOSED)
    return changed_where(text, is_split, partial(unicodedata.normalize, "NFC"))
