"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

Logs = Annotated[list[str], Argument(metavar="LOGS", help="Files, folders, patterns or s3:// URLs.")]
Metrology = Annotated[
    list[str] | None, Option(metavar="PATH", help="Measurements kept in a table of their own.")
]
ProfileFile = Annotated[Path, Option(metavar="FILE", help="The profile: what each column means.")]
ModelFolder = Annotated[Path, Option(metavar="DIR", help="The model folder.")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Read and score on this Dask cluster.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output of an earlier run.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
HistoryFolder = Annotated[Path, Option(metavar="DIR", help="The folder that score --history writes.")]
Unfit = Annotated[
    Path | None,
    Option("--history", metavar="DIR", help="Leave out this history's real incidents and faulty gauges."),
]
Note = Annotated[str, Option(metavar="TEXT", help="Why, for whoever reads it later.")]
By = Annotated[str | None, Option(metavar="NAME", help="The name to record; by default your login.")]
DeviceChoice = Annotated[
    Literal["auto", "cpu", "cuda"],
    Option(metavar="auto|cpu|cuda", help="Where to train; auto takes a CUDA GPU if one works."),
]
Since = Annotated[str | None, Option(metavar="TIME", help="Use only the wafers from this time on.")]
ExcludedLots = Annotated[list[str] | None, Option(metavar="LOT", help="Leave a known excursion out.")]
Escapes = Annotated[
    str | None, Option(metavar="RATE", help="The share that may leave bad and unmeasured, as in 500ppm.")
]
