"""Plain data into a template, and the page onto the disk."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from hcm_monitor import __version__, wording
from hcm_monitor.reporting import display as formats
from hcm_monitor.storage.folders import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("hcm_monitor.reporting"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "amount": wording.amount,
    "counted": wording.counted,
    "percent": wording.percent,
    "in_words": wording.reason_in_words,
    "error": formats.error_in_words,
    "moment": formats.moment,
    "period": formats.period,
    "rounded": formats.rounded,
    "setting": formats.setting_in_words,
    "some": formats.some,
    "worst_first": formats.worst_first,
    "n": "{:,}".format,
}


def write_page(path: Path, template: str, **data: Any) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(version=__version__, **data))
