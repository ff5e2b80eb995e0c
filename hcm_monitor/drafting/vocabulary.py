"""What fabs call things. Each pattern is matched against a column name's words."""

import re

_ID = r"( ?(id|no|nr|num|number|name|code|key))?"
_GEOMETRY = (
    r"bow|warp|ttv|ltv|thk|thick|thickness|flatness|sfqr|gbir|sori|removal|removed|stepheight|roughness"
)

# The first pattern of a list that fits a column wins.
LOT = [rf"lot{_ID}", rf"(\w+ )+lot{_ID}", rf"(batch|로트|랏|los|charge){_ID}"]
LOT_LIKE = [rf"(cassette|carrier|foup|run|period|experiment){_ID}"]
WAFER_ID = [r"(wafer|wfr|wf|substrate) ?(id|name|key|serial)", r"(\w+ )+wafer ?id"]
POSITION = [rf"(wafer|wfr|wf|웨이퍼){_ID}", rf"slot{_ID}"]
OTHER_ID = [rf"(serial|sample|part|unit|scribe|row){_ID}", r"(\w+ )*(id|key)"]
TIME = [r".*\b(process|processed|start|started)\b.*", r".*"]
TIME_NUMBER = [r"(time ?stamp|date ?time|date|time|epoch)", r".*\b(timestamp|date|at)"]
CLOCK = [r"(t|time|elapsed|elapsed time|seconds|timestamp)( (s|sec|seconds))?"]
STEP = [rf"((recipe|process) )?(step|phase){_ID}", rf"(chamber|stage|state){_ID}"]
SITE = [rf"(site|position|pos|point|location){_ID}"]
X, Y = ([rf"((site|pos|position|die) )?{axis}( (pos|position|coord))?( (mm|cm|um|μm|m))?"] for axis in "xy")
PARAMETER = [r"(parameter|param|item|variable|metric|sensor|signal|tag|measurement)( ?(id|name))?", r"name"]
VALUE = [r"(value|val|reading|result)", r"\w+ value"]
CONTEXT = [rf"(tool|machine|equipment|eqp|chamber|product|recipe|stage|head|platen|line)( group| type)?{_ID}"]
ID_LIKE = [r"(\w+ )*(id|key|serial|uuid)", r"index|idx|row", r"unnamed \d+"]
VERDICT = [r".*\b(grade|result|disposition|verdict|judge|judgement|bin|fail|fault|defect|yield|label)\b.*"]
FINISHED = [rf".*\b({_GEOMETRY}|post(?!ion)[a-z]*|final|after|outgoing)\b.*"]
UPSTREAM = [r".*\b(pre(?!ss|d)[a-z]*|incoming|initial|before|in|upstream|target|setpoint|pad|carrier)\b.*"]


def words(name: str) -> str:
    """`WaferID`, `wafer_id` and `Wafer ID ` all give `wafer id`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Za-z])(?=\d)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", spaced.casefold()))


def fits(patterns: list[str], name: str) -> bool:
    return any(re.fullmatch(pattern, words(name)) for pattern in patterns)


def named(patterns: list[str], names: list[str]) -> list[str]:
    """The names that fit, best first."""
    found = (name for pattern in patterns for name in names if fits([pattern], name))
    return list(dict.fromkeys(found))


def first(patterns: list[str], names: list[str]) -> str | None:
    return next(iter(named(patterns, names)), None)


def unit_in(name: str) -> str:
    """The unit in `Thickness (nm)`, `bow [µm]` or `ttv_um`."""
    found = re.search(r"[(\[]([^\d()\[\]][^()\[\]]{0,9})[)\]]|_(nm|um|µm|mm|cm)$", name)
    return (found[1] or found[2]) if found else ""


def place_in(name: str) -> tuple[float, float] | None:
    """The coordinates in `thk_x-19_y38`."""
    found = re.search(r"(?<![a-z])x[=_]?(-?\d+(?:\.\d+)?)[_ ,]*y[=_]?(-?\d+(?:\.\d+)?)", name.lower())
    return (float(found[1]), float(found[2])) if found else None
