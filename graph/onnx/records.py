"""What ONNX has no field for and training needs, as `export_onnx` keeps it in `metadata_props`.

Other runtimes ignore these entries.
"""

import json

import onnx_ir as ir

#: On a stored tensor: `parameter`, `buffer` or `constant`.
ROLE = "pallas_ops.role"
#: On a stored tensor: the name of the weight that it is tied to.
TIED_TO = "pallas_ops.tied_to"
#: On a tied tensor that is the transpose of that weight.
TRANSPOSED = "pallas_ops.transposed"
#: On a node: `Settings`, as JSON.
SETTINGS = "pallas_ops.settings"

#: How a node trains: `stop_gradient`, or the op's `padding_idx`, `training_mode` or `unbiased`.
Settings = dict[str, bool | int]


def recorded_settings(node: ir.Node) -> Settings:
    text = node.metadata_props.get(SETTINGS, "{}")
    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict):
        raise ValueError(f"its metadata {SETTINGS} is no JSON object")
    return settings
