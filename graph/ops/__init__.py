"""Every op class, in a folder for each family."""

# ruff: noqa: F403
from ..op.pickling import publish
from ..op.sources import *
from .attention import *
from .composite import *
from .control_flow import *
from .gradients import *
from .losses import *
from .maths import *
from .microsoft import *
from .ml import *
from .modes import *
from .nn import *
from .quantised import *
from .spatial import *
from .tensor import *
from .training import *

__all__ = [name for name, cls in sorted(vars().items()) if isinstance(cls, type) and name[0] != "_"]
publish(globals())
