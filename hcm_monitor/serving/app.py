"""The requests. Each calls a verb, and gives its result or its message."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import anyio
from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from hcm_monitor import __version__
from hcm_monitor.alerts.records import Incident, Judgement
from hcm_monitor.api import lookup
from hcm_monitor.api.decisions import DecisionResult, decide
from hcm_monitor.api.lots import lots
from hcm_monitor.disposition.records import OpenLot, Verb
from hcm_monitor.errors import (
    BusyError,
    HcmError,
    OutOfDateError,
    UnknownIdError,
    UsageError,
    explains_system_errors,
)
from hcm_monitor.history.lot_state import LotState, lot_states
from hcm_monitor.history.runs import read_history
from hcm_monitor.nightly.recorder import Recorded, Recorder
from hcm_monitor.serving.pages import Pages
from hcm_monitor.serving.rows import MOST_BYTES, Rows, frame_in, frames_of

MOST_WAIT = 60  # seconds, that posted rows wait for the history
_PARQUET = "application/vnd.apache.parquet"
_STATUS: dict[type[HcmError], int] = {UnknownIdError: 404, OutOfDateError: 409}
_BODY_OF_SCORE = {
    "application/json": {"schema": Rows.model_json_schema()},
    _PARQUET: {"schema": {"type": "string", "format": "binary"}},
}


class Reason(BaseModel):
    model_config = ConfigDict(extra="forbid")

    note: str = Field("", max_length=2000, description="Why. It goes on record.")


class Decision(Reason):
    version: str | None = Field(
        None, description="The lot's, as last seen. If it has changed, nothing is done."
    )


class Answer(Reason):
    judgement: Judgement = Field(alias="as")


class Refusal(BaseModel):
    detail: str


class Health(BaseModel):
    version: str
    runs: int
    last_scored: str | None = Field(description="In UTC.")


def _user(request: Request) -> str:
    return str(request.state.user)


User = Annotated[str, Depends(_user)]


def make_app(recorder: Recorder, site: Path, has_buttons: bool) -> FastAPI:
    history = recorder.history
    pages = Pages(history, site, has_buttons)
    # Requests wait here for their turn, and so take no thread from the others.
    scoring, reading_pages = anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)
    app = FastAPI(
        title="hcm-monitor",
        version=__version__,
        docs_url=None,  # those pages load scripts from the internet
        redoc_url=None,
        responses={"4XX": {"model": Refusal}, 503: {"model": Refusal}},
        exception_handlers={HcmError: _refusal, ValidationError: _invalid, RequestValidationError: _invalid},
    )
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=MOST_BYTES)

    @app.get("/api/health")
    @explains_system_errors
    def health() -> Health:
        """Check that the history can be read, and say when it last had a run."""
        with read_history(history) as record:
            last = record.night(record.runs[-1]).scored_at if record.runs else None
            return Health(version=__version__, runs=len(record.runs), last_scored=last)

    @app.get("/api/lots")
    def open_lots(action: Literal["hold", "measure", "review"] | None = None) -> list[OpenLot]:
        """List the open lots, the most urgent first."""
        return lots(history=history, action=action)

    @app.get("/api/lots/{id:path}")
    @explains_system_errors
    def lot(id: str) -> LotState:
        """Say whether a lot may move on. Its id must be exactly that of the logs."""
        with read_history(history) as record:
            if id not in record.lots["lot"]:
                raise UnknownIdError(f"No lot {id!r} is on record.", "Post its logs first.")
            return lot_states(record, [id])[0]

    def add_verb(verb: Verb) -> None:
        @app.post(f"/api/lots/{{id:path}}/{verb}", name=verb, description="The id is LOT, or LOT/WAFER.")
        @explains_system_errors
        def decide_on(id: str, decision: Decision, user: User) -> DecisionResult:
            return decide(verb, id, history, decision.note, user, decision.version)

    for verb in get_args(Verb):
        add_verb(verb)

    @app.post("/api/incidents/{id}/ack")
    def ack(id: str, answer: Answer, user: User) -> Incident:
        """Say whether an incident is a real fault or is fine."""
        return lookup.ack(id, history=history, as_=answer.judgement, note=answer.note, by=user)

    @app.post("/api/score", openapi_extra={"requestBody": {"required": True, "content": _BODY_OF_SCORE}})
    async def score(request: Request, user: User, table: Literal["logs", "metrology"] = "logs") -> Recorded:
        """Record rows as `score` would, and say how their lots stand. `table` is that of a Parquet body."""
        body = await request.body()
        deadline = time.monotonic() + MOST_WAIT

        def record() -> Recorded:
            if body.startswith(b"PAR1") or request.headers.get("content-type") == _PARQUET:
                frames = {"logs": [], "metrology": [], table: [frame_in(body)]}
            else:
                frames = {name: frames_of(rows) for name, rows in Rows.model_validate_json(body)}
            if not any(frame.height for each in frames.values() for frame in each):
                raise UsageError("There are no rows.", "Give some under logs or metrology.")
            if (wait := deadline - time.monotonic()) < 0:
                raise BusyError("Other requests have kept this one waiting.", "Send it again.")
            return recorder.record(frames["logs"], frames["metrology"], by=user, wait=wait)

        return await anyio.to_thread.run_sync(record, limiter=scoring)

    @app.get("/{name:path}", include_in_schema=False)
    async def page(name: str) -> Response:
        return await anyio.to_thread.run_sync(pages.get, name or "index.html", limiter=reading_pages)

    return app


async def _refusal(_: Request, error: HcmError) -> Response:
    """Give the command's message. Unless the request is at fault, it may succeed later."""
    if not isinstance(error, UsageError):
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "5"})
    without_path = HcmError(error.cause, error.remedy, None if isinstance(error.where, Path) else error.where)
    return JSONResponse({"detail": str(without_path)}, _STATUS.get(type(error), 400))


async def _invalid(_: Request, error: Any) -> Response:
    """Name the first fault, without quoting the request."""
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"][:3])) or "body"
    return JSONResponse({"detail": str(HcmError(f"{first['msg']}.", "See /openapi.json.", place))}, 400)
