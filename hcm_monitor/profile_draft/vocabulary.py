"""The names that fabs give to their columns."""

import re
from collections.abc import Sequence


class Term:
    """The ways to name one thing, best first. Each pattern is matched against a column name's words."""

    def __init__(self, *patterns: str) -> None:
        self.patterns = patterns

    def __add__(self, other: "Term") -> "Term":
        return Term(*self.patterns, *other.patterns)

    def fits(self, name: str) -> bool:
        return any(re.fullmatch(pattern, _words(name)) for pattern in self.patterns)

    def all_in(self, names: Sequence[str]) -> list[str]:
        """List the names that fit, best first."""
        found = []
        for pattern in self.patterns:
            found += [name for name in names if re.fullmatch(pattern, _words(name))]
        return list(dict.fromkeys(found))

    def best_in(self, names: Sequence[str]) -> str | None:
        return next(iter(self.all_in(names)), None)


_ID = r"( ?(id|no|nr|num|number|name|code|key|번호|番号|编号|編號|号|號))?"
_AXIS = r"((site|pos|position|die) )?{}( (pos|position|coord))?( (mm|cm|um|μm|m))?"
_GEOMETRY = (
    r"bow|warp|ttv|ltv|thk|thick|thickness|flatness|sfqr|gbir|sori|removal|removed|stepheight|roughness"
)
_TIME_WORDS = r"time|clock|uhrzeit|zeit|heure|hora|時刻|時間|时间|시각|시간"
_STATISTIC = (
    r"\b(min|minimum|max|maximum|mean|ave|avg|average|median|range|sigma|sd|st ?d?(ev| dev)|std|ttv)\b"
)

# Ids
LOT = Term(rf"lot{_ID}", rf"(\w+ )+lot{_ID}", rf"(batch|로트|랏|los|charge|ロット|批|批次){_ID}")
CARRIER = Term(rf"(cassette|cst|carrier|foup|boat){_ID}")
LOT_STAND_IN = Term(*CARRIER.patterns, rf"(run|period|experiment){_ID}")
WAFER_ID = Term(r"(wafer|wfr|wf|substrate) ?(id|name|key|serial)", r"(\w+ )+wafer ?id")
SLOT = Term(  # a wafer's number within its lot
    rf"(wafer|wfr|wf|웨이퍼|ウ[ェエ]ー?ハー?|晶圆|晶圓){_ID}", rf"(slot|슬롯|スロット){_ID}"
)
WAFER_STAND_IN = Term(rf"(serial|sample|part|unit|scribe|row){_ID}", r"(\w+ )*(id|key)")
WAFER = WAFER_ID + SLOT + Term(WAFER_STAND_IN.patterns[0])
RUN = Term(rf"(\w+ )*(run|batch|charge|ingot|boule|block|job){_ID}")  # of several wafers at once
ID_OR_COUNTER = Term(r"(\w+ )*(id|key|serial|uuid)", r"index|idx|row", r"unnamed \d+")
REPEAT = Term(rf"(repeat|repetition|rep|trial|pass|attempt|rework){_ID}")  # of one wafer

# Times
PROCESS_TIME = Term(r".*\b(process|processed|start|started)\b.*", r".*")
TIME_AS_NUMBER = Term(r"(time ?stamp|date ?time|date|time|epoch)", r".*\b(timestamp|date|at)")
EPOCH_TIME = Term(r".*\b(time|ts|epoch|start|started|end|ended|finished)\b.*")  # if its numbers fit too
EXPORT_TIME = Term(r".*\b(export|extract|upload|insert|updat|modif)[a-z]*\b.*")
MEASURED_AT = Term(r".*\b(meas|metro|inspect|gauge|gage)[a-z]*\b.*")
TIME_OF_DAY = Term(rf".*\b({_TIME_WORDS})\b.*")
BARE_TIME = Term(rf"((start|end|process|run|log) )?({_TIME_WORDS})")
DURATION = Term(r".*\b(time|duration|elapsed|cycle)\b.*")  # unless it is of the date's event
CLOCK = Term(r"(t|time|elapsed|elapsed time|seconds|timestamp)( (s|sec|seconds))?")

# What a row of a trace or a long table is a reading of
STEP = Term(rf"((recipe|process) )?(step|phase){_ID}", rf"(chamber|stage|state){_ID}")
SITE = Term(rf"(site|position|pos|point|location){_ID}")
X = Term(_AXIS.format("x"))
Y = Term(_AXIS.format("y"))
PARAMETER = Term(
    r"(parameter|param|item|variable|metric|sensor|signal|tag|measurement)( ?(id|name))?", "name"
)
VALUE = Term(r"(value|val|reading|result)", r"\w+ value")

# What is known before the wafer is measured, and what is not
CONTEXT = Term(
    rf"(tool|machine|equipment|eqp|chamber|product|recipe|stage|head|platen|line)( group| type)?{_ID}"
)
TOOL_OF_STEP = Term(rf"(\w+ )+(tool|machine|equipment|eqp|chamber|recipe){_ID}")  # such as saw_tool
GAUGE = Term(
    rf"(\w+ )*(gauge|gage|instrument){_ID}",
    rf"(meas|metro|inspect)[a-z]* (tool|machine|equipment|eqp|station|system){_ID}",
    rf"(tool|machine|equipment|eqp|station|tester){_ID}",
)
UPSTREAM = Term(
    r".*\b(pre(?!ss|d)[a-z]*|incoming|initial|before|vor|avant|in|upstream|target|setpoint|pad|carrier)\b.*"
)
SETTING = Term(r".*\b(time|duration|pressure|force|load|speed|temp|temperature|flow|power)\b.*")
STATISTIC = Term(rf".*{_STATISTIC}.*")
VERDICT = Term(
    r".*\b(grade|result|disposition|verdict|judge|judgement|bin|fail|fault|defect|yield|label)\b.*"
)
MEDIAN_SURFACE = Term(r".*\b(shape|median|surface|bow|warp|sori)\b.*")
FINISHED = Term(rf".*\b({_GEOMETRY}|post(?!ion)[a-z]*|final|after|outgoing)\b.*")


def _words(name: str) -> str:
    """Split a name into words: `WaferID`, `wafer_id` and `Wafer ID ` all give `wafer id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def event_in(name: str) -> str:
    """Find what a time is the time of: `StartDate` and `start_time` give `start`."""
    return " ".join(re.sub(rf"\b(date|day|datum|{_TIME_WORDS})\b", "", _words(name)).split())


def without_statistic(name: str) -> str:
    """Find what a statistic is of: `Width Max` and `avg_width` give `width`."""
    return " ".join(re.sub(_STATISTIC, "", _words(name)).split())


def unit_in(name: str) -> str:
    """Find the unit in `Thickness (nm)`, `bow [µm]` or `ttv_um`."""
    found = re.search(r"[(\[]([^\d()\[\]][^()\[\]]{0,9})[)\]]|_(nm|um|µm|mm|cm)$", name)
    return (found[1] or found[2]) if found else ""


def coordinates_in(name: str) -> list[float] | None:
    """Find the x and y in `thk_x-19_y38`."""
    found = re.search(r"(?<![a-z])x[=_]?(-?\d+(?:\.\d+)?)[_ ,]*y[=_]?(-?\d+(?:\.\d+)?)", name.lower())
    return [float(found[1]), float(found[2])] if found else None
