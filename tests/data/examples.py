"""What the tests of data sets share."""

import pyarrow as pa


def examples(dataset):
    return pa.concat_tables(chunk.examples for chunk in dataset.read(10_000))


def values(table, name):
    """The ids of a feature, one after another."""
    return table[name].combine_chunks().flatten().to_pylist()
