"""Write the join as a PyFlink job: one file that needs only PyFlink, for `flink run --python`.

monolith-torch flink output=flink_join.py
"""

from dataclasses import dataclass
from importlib.resources import files

from monolith_torch.errors import InputError


@dataclass
class FlinkConfig:
    """Where to write the job.

    Attributes:
        output: The Python file to write, as a path or URL.
        overwrite: Whether to replace a file that has other content.
    """

    output: str = "flink_join.py"
    overwrite: bool = False


def run(config: FlinkConfig) -> None:
    from monolith_torch.io import StoragePath

    if not config.output.endswith(".py"):
        raise InputError(f"output={config.output} must end in .py, which `flink run --python` requires")
    job = files("monolith_torch").joinpath("streaming/flink/flink_join.py").read_bytes()
    output = StoragePath(config.output)
    if config.overwrite:
        output.write_bytes(job)
    elif output.claim(job) != job:
        raise InputError(
            f"{output} exists and differs from this version's job: set overwrite=true to replace it"
        )
    print(f"Wrote {output}")
