"""The one signature that every teacher has."""

from collections.abc import Callable
from dataclasses import dataclass

from hcm_monitor.method import Floats
from hcm_monitor.training.lessons import Lesson
from hcm_monitor.training.problem import Predictor, Problem


@dataclass(frozen=True)
class Member:
    """What a teacher has learned from one lesson."""

    predict: Predictor  # from rows like `problem.x` to rows like `lesson.y`
    metric: Floats | None = None  # how much each input counts in a distance, if the teacher finds that out


Teach = Callable[[Problem, list[Lesson]], list[Member]]


def one_by_one(fit: Callable[[Problem, Lesson], Member]) -> Teach:
    """For a teacher that gains nothing from having several lessons at once."""
    return lambda problem, lessons: [fit(problem, lesson) for lesson in lessons]
