"""The site's own copies of the nightly reports, so that it is whole wherever it is put."""

import re
from pathlib import Path

from hcm_monitor.history.reports import report_of
from hcm_monitor.history.runs import History
from hcm_monitor.run_folder.tables import RunFolder
from hcm_monitor.storage.atomic import write_text
from hcm_monitor.trending.site_folder import SiteFolder

_LINK = re.compile(r'<a data-night="(\d+)" href="[^"]*">')


def copy_reports(site: SiteFolder, history: History) -> None:
    """Those that are new, or were written again."""
    last_in_folder = {out: run for run in history.runs if (out := history.record(run).out)}
    for folder, run in sorted(last_in_folder.items(), key=lambda pair: pair[1]):
        copy = site.report(run)
        is_newer = _written_at(RunFolder(Path(folder)).report) > _written_at(copy)
        if is_newer and (report := report_of(history, run)):
            copy.parent.mkdir(exist_ok=True)
            page = report.read_text(encoding="utf-8", errors="replace")
            write_text(copy, _LINK.sub(lambda link: _link_to(site.report(int(link[1]))), page))


def _written_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _link_to(copy: Path) -> str:
    return f'<a href="{copy.name}">' if copy.exists() else "<a>"
