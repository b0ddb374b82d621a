"""The earlier names of what is now in `evaluated.py`."""

from typing import Any

from genbound._analyze.evaluated import EvaluatedModel


class Subject(EvaluatedModel):
    start: Any = property(lambda self: self)
    features: Any = property(lambda self: self.cut)
    check = EvaluatedModel.check_init


open_subject = Subject


def counts_of(answers: Any) -> Any:
    return answers.counts
