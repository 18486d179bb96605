"""Loading and saving ONNX models. Nothing outside this package knows the file format."""

try:
    import onnx  # noqa: F401
    import onnx_ir  # noqa: F401
except ImportError as error:
    raise ImportError('ONNX support needs an extra: pip install "pallas-ops[onnx]"') from error

from ..op.pickling import publish
from . import backend
from .errors import OnnxError
from .export import export_onnx
from .load.model import load_onnx, tensor_roles
from .load.registry import register
from .roles.inference import TensorRole
from .roles.table import RoleTable
from .save import save_onnx

__all__ = [
    "OnnxError",
    "RoleTable",
    "TensorRole",
    "backend",
    "export_onnx",
    "load_onnx",
    "register",
    "save_onnx",
    "tensor_roles",
]
publish(globals())
