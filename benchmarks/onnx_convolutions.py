"""Convolutional networks on the CPU: inference against onnxruntime, and steps against PyTorch.

python -m benchmarks.onnx_convolutions
"""

import io

import jax
import torch
import transformers

from graph import load_onnx

from .runtime import against_onnxruntime
from .timing import compare

BATCH, SIDE = 8, 224
NETWORKS = {
    "MobileNetV2": transformers.MobileNetV2Config(tf_padding=False, initializer_range=0.2),
    "ResNet-18": transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512]
    ),
}


def measure(name: str, config: transformers.PretrainedConfig) -> None:
    """Both steps take the gradient of all weights, with the batch norms in inference mode."""
    network = transformers.AutoModelForImageClassification.from_config(config).eval()
    images = torch.randn(BATCH, 3, SIDE, SIDE)
    torch.onnx.export(network, (images,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    print(f"{name}, {BATCH} images of {SIDE} × {SIDE}")
    against_onnxruntime(file.getvalue(), {"x": images.numpy()})

    model = load_onnx(file.getvalue()).compile()
    (params, state), x = model.init(), jax.device_put(images.numpy())
    step = jax.jit(jax.grad(lambda params, x: (model.apply(params, state, x)[0] ** 2).mean()))

    def torch_step() -> None:
        network.zero_grad()
        network(images).logits.square().mean().backward()

    theirs, ours = compare({"PyTorch": torch_step, "graph": lambda: step(params, x)}).values()
    print(f"  step {1e3 * ours:.1f} ms, {ours / theirs:.2f} of PyTorch's time")


if __name__ == "__main__":
    with jax.default_device(jax.devices("cpu")[0]):
        for name, config in NETWORKS.items():
            measure(name, config)
