"""Lets an example import the modules beside it, as it can when it is run as a script."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "examples"))
