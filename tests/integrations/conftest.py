"""Tunix pins packages that the other tests need newer, so `.ci/run` gives it an environment."""

import importlib.util

collect_ignore = [] if importlib.util.find_spec("tunix") else ["test_tunix.py"]
