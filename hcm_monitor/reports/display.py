"""Writing a page from its template, and the filters that turn values into text on the way."""

import base64
import gzip
import json
import re
import shlex
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from hcm_monitor import __version__, wording
from hcm_monitor.alerts.records import answer_in_words, lines_to_copy
from hcm_monitor.disposition.words import entry_in_words, named
from hcm_monitor.model.saved import Period
from hcm_monitor.profile import Limits
from hcm_monitor.profile.measurement import setting_in_words, specs_in_words
from hcm_monitor.readers.names import unit_of_input
from hcm_monitor.run_folder.verdict import Headline
from hcm_monitor.scoring.sampling import why_in_words
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.table.causes import NO_PROOF
from hcm_monitor.table.columns import kind_of
from hcm_monitor.wording import moment

MOST_INCIDENTS = 12  # at the top of a page
_COMMENT_OR_INDENT = re.compile(r"^ +| *(?<![^ \n])(// .*|/\* .* \*/)$", re.MULTILINE)
_HEALTH = {"healthy": "healthy", "recalibrate": "needs recalibrating", "retrain": "needs retraining"}


def render(template: str, **data: object) -> Markup:
    return Markup(_TEMPLATES.get_template(template).render(data))


def write_page(path: Path, template: str, headline: Headline, **data: object) -> None:
    write_text(path, render(template, headline=headline, version=__version__, **data))


def period(times: Period) -> str:
    first = moment(times.first)
    last = moment(times.last)
    if first.endswith(" 00:00") and last.endswith(" 00:00"):  # the logs have dates alone
        first = first.removesuffix(" 00:00")
        last = last.removesuffix(" 00:00")
    return first if first == last else f"{first} to {last}"


def spec_between(lower: float | None, upper: float | None, unit: str) -> str:
    if lower is None and upper is None:
        return "none"
    return setting_in_words(Limits(lower=lower, upper=upper), unit)


def packed(data: object) -> str:
    """Encode data as text in which no user's name can end a tag or a string. page.js can `unpack` it."""
    text = json.dumps(data, default=vars, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=6, mtime=0)).decode()


def _lot_command(lot: str, verb: str, history: str) -> str:
    return shlex.join(["hcm-monitor", verb, lot, "--history", history, "--note", ""])


def _compact(code: str) -> Markup:
    """Leave the comments and indents out of our styles and scripts, which every page has a copy of."""
    return Markup(_COMMENT_OR_INDENT.sub("", code))


def _visible(value: object) -> object:
    """Show a control character in a name as the terminal shows it. Markup is ours, and stays."""
    return wording.as_text(value) if type(value) is str else value


_TEMPLATES = Environment(
    loader=PackageLoader("hcm_monitor.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"most_incidents": MOST_INCIDENTS, "no_proof": NO_PROOF}
_TEMPLATES.filters |= {
    "address": lambda name: quote(name or "", safe=""),
    "amount": wording.amount,
    "answer": answer_in_words,
    "chance": wording.chance,
    "coefficient": wording.coefficient,
    "commands": lines_to_copy,
    "compact": _compact,
    "counted": wording.counted,
    "entry": entry_in_words,
    "error": lambda error, measurement: kind_of(measurement).error_in_words(error, measurement.unit),
    "expected": wording.expected,
    "health": lambda verdict: _HEALTH.get(verdict, "too few measurements to tell"),
    "listed": wording.listed,
    "lot_command": _lot_command,
    "moment": moment,
    "n": "{:,}".format,
    "named": named,
    "packed": packed,
    "percent": wording.percent,
    "period": period,
    "ppm": wording.ppm,
    "rounded": wording.rounded,
    "setting": setting_in_words,
    "spec_between": spec_between,
    "specs": specs_in_words,
    "unit_of": unit_of_input,
    "why": why_in_words,
}
