"""The operators of `ai.onnx.ml`, to which scikit-learn, XGBoost and LightGBM models export."""

# ruff: noqa: F403
from .classical import *
from .features import *
from .linear import *
from .maps import *
from .support_vectors import *
from .trees import *
