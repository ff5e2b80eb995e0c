"""The pages of `trends`, kept current in a folder of the server's own."""

import base64
import hashlib
import re
import threading
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.responses import HTMLResponse, Response

from hcm_monitor.api.trends import trends
from hcm_monitor.history.folder import changes_in, last_run_in

_FILE = re.compile(r"(lots/|nights/)?\w[\w-]*\.(html|js|csv)", re.ASCII)
_TYPES = {".js": "text/javascript", ".csv": "text/csv"}
_POLICY_FOR_A_FILE = re.compile(r'<meta http-equiv="Content-Security-Policy"[^>]*>')
_POLICY = (
    "default-src 'none'; script-src 'self' 'sha256-{}'; style-src 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_BUTTONS = Path(__file__).with_name("decide.js")


class Pages:
    def __init__(self, history: Path, folder: Path, has_buttons: bool) -> None:
        self.history = history
        self.folder = folder
        self.has_buttons = has_buttons
        self._changes: object = None  # of the history, that the folder has taken in
        self._lock = threading.Lock()

    def get(self, name: str) -> Response:
        if name == _BUTTONS.name:
            return Response(_BUTTONS.read_bytes(), media_type=_TYPES[".js"])
        if not last_run_in(self.history):
            raise HTTPException(404, "Nothing has been scored yet, so there are no pages.")
        path = self.folder / name
        if not (_FILE.fullmatch(name) and len(name) < 100 and (content := self._current(path))):
            raise HTTPException(404, "There is no such page.")
        if path.suffix == ".html":
            return self._page(content.decode(), to_top="../" * name.count("/"))
        return Response(content, media_type=_TYPES[path.suffix])

    def _current(self, path: Path) -> bytes | None:
        with self._lock:
            if (changes := changes_in(self.history)) != self._changes or not self.folder.exists():
                trends(history=self.history, out=self.folder)
                self._changes = changes
            return path.read_bytes() if path.is_file() else None

    def _page(self, text: str, to_top: str) -> Response:
        """Allow only the page's own script, which is its last, and those that this server gives."""
        script = text.rpartition("<script>")[2].partition("</script>")[0]
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        text = _POLICY_FOR_A_FILE.sub("", text, count=1)
        if self.has_buttons:
            text = text.replace("</body>", f'<script src="{to_top}{_BUTTONS.name}"></script></body>')
        return HTMLResponse(text, headers={"Content-Security-Policy": _POLICY.format(digest)})
