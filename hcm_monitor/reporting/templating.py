"""Plain records into a template, and the page onto the disk."""

from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from hcm_monitor import __version__, wording
from hcm_monitor.reporting import display
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.table import reasons
from hcm_monitor.table.kinds import kind_of

_TEMPLATES = Environment(
    loader=PackageLoader("hcm_monitor.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "amount": wording.amount,
    "coefficient": wording.coefficient,
    "counted": wording.counted,
    "percent": wording.percent,
    "in_words": reasons.in_words,
    "worst_first": reasons.worst_first,
    "is_measured_out": reasons.is_measured_out,
    "kind": kind_of,
    "error": display.error_in_words,
    "moment": display.moment,
    "period": display.period,
    "rounded": display.rounded,
    "setting": display.setting_in_words,
    "specs": display.specs_in_words,
    "listed": display.listed,
    "n": "{:,}".format,
}


def write_page(path: Path, template: str, **data: object) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(version=__version__, **data))
