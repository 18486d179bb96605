"""One-layer models, and small networks built from the IR."""

import numpy as np

from graph import Graph, Sequential, ops


def layer_graph(layer, shape, dtype="float32"):
    """A graph that applies `layer`, named "layer", to one input."""
    g = Graph()
    results = layer(g.input(dtype, shape, name="x"), name="layer")
    g.output(*(results if isinstance(results, tuple) else [results]))
    return g


def random_checkpoint(model, seed=0):
    """Weights and running statistics that are far from their initial values."""
    rng = np.random.default_rng(seed)
    checkpoint = {}
    for name, weight in model.weights.items():
        values = rng.standard_normal(weight.shape) / np.prod(weight.shape[1:]) ** 0.5
        checkpoint[name] = (np.exp(values) if name.endswith("var") else values).astype(weight.dtype)
    return checkpoint


def run_layer(layer, x, **options):
    """The layer's output and new state, and the checkpoint that it started from."""
    model = layer_graph(layer, x.shape, x.dtype).compile()
    checkpoint = random_checkpoint(model)
    return *model.apply(*model.load(checkpoint), x, **options), checkpoint


def conv_norm(x, channels_in, channels, size, stride=1, names=("conv", "bn")):
    conv = ops.Conv2d(channels_in, channels, size, stride, size // 2, bias=False)
    return ops.BatchNorm2d(channels)(conv(x, name=names[0]), name=names[1])


def resnet18():
    """Under the weight names that timm and torchvision use."""
    g = Graph()
    x = g.input("float32", ("batch", 3, None, None), name="image")
    x = ops.MaxPool2d(3, 2, 1)(ops.Relu()(conv_norm(x, 3, 64, 7, 2, ("conv1", "bn1"))))
    width = 64
    for stage, channels in enumerate((64, 128, 256, 512), 1):
        for block in range(2):
            with g.name_scope(f"layer{stage}.{block}"):
                stride = channels // width
                y = ops.Relu()(conv_norm(x, width, channels, 3, stride, ("conv1", "bn1")))
                y = conv_norm(y, channels, channels, 3, 1, ("conv2", "bn2"))
                if stride > 1:
                    x = conv_norm(x, width, channels, 1, stride, ("downsample.0", "downsample.1"))
                x, width = ops.Relu()(x + y), channels
    pooled = Sequential(ops.AdaptiveAvgPool2d(1), ops.Flatten())(x)
    g.output(ops.Linear(512, 1000)(pooled, name="fc"))
    return g
