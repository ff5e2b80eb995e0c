"""Plain records into a template, and the page onto the disk."""

import base64
import gzip
import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from hcm_monitor import __version__, wording
from hcm_monitor.profile.words import setting_in_words, specs_in_words
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.reports import chart as svg_paths
from hcm_monitor.reports import display
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.table import reasons
from hcm_monitor.table.columns import kind_of


def packed(data: object) -> str:
    """Records as text in which no user's name can end a tag or a string. page.js can `unpack` it."""
    text = json.dumps(data, default=vars, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _visible(value: object) -> object:
    """A control character in a name is shown as the terminal shows it. Markup is ours, and stays."""
    return wording.as_text(value) if type(value) is str else value


_TEMPLATES = Environment(
    loader=PackageLoader("hcm_monitor.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "amount": wording.amount,
    "chance": wording.chance,
    "ppm": wording.ppm,
    "coefficient": wording.coefficient,
    "counted": wording.counted,
    "percent": wording.percent,
    "in_words": reasons.in_words,
    "worst_first": reasons.worst_first,
    "is_measured_out": reasons.is_measured_out,
    "kind": kind_of,
    "error": display.error_in_words,
    "health": display.health_in_words,
    "moment": display.moment,
    "period": display.period,
    "rounded": display.rounded,
    "setting": setting_in_words,
    "spec_between": display.spec_between,
    "specs": specs_in_words,
    "listed": wording.listed,
    "n": "{:,}".format,
    "packed": packed,
    "paths": svg_paths.svg_paths,
    "ticks": svg_paths.ticks,
    "unit_of": unit_of_input,
}


def write_page(path: Path, template: str, **data: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(version=__version__, **data))
