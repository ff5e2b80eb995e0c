"""The verbs. They only put the other packages' steps in order."""

import os

PathLike = str | os.PathLike[str]
