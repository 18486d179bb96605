"""What every test shares: four CPU devices, and the split between the quick and the full run."""

import os

# Each interpreted warpgroup blocks one of XLA's threads; with too few, JAX 0.10 hangs.
os.environ.setdefault("PJRT_NPROC", "16")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax

jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption(
        "--full",
        action="store_true",
        help="also run the exhaustive sweeps, and the tests that need PyTorch or download a model",
    )


def pytest_ignore_collect(collection_path, config):
    if collection_path.stem.endswith(("_torch", "_hub")) and not config.getoption("--full"):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(
            items=[x for x in items if x.get_closest_marker("exhaustive")]
        )
        items[:] = [x for x in items if not x.get_closest_marker("exhaustive")]
