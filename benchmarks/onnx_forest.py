"""A random forest of 500 trees from scikit-learn, against onnxruntime on the CPU.

python -m benchmarks.onnx_forest
"""

import numpy as np
import skl2onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

from .runtime import against_onnxruntime

TREES, ROWS, TRAINING_ROWS = 500, 10_000, 2_000


def main() -> None:
    x, y = make_classification(TRAINING_ROWS + ROWS, 20, n_informative=10, random_state=0)
    x = x.astype(np.float32)
    forest = RandomForestClassifier(TREES, random_state=0).fit(x[ROWS:], y[ROWS:])
    # Without `ZipMap`, whose 10,000 dicts only onnxruntime would build.
    source = skl2onnx.to_onnx(forest, x[:1], options={"zipmap": False}).SerializeToString()
    nodes = sum(tree.tree_.node_count for tree in forest.estimators_)
    print(f"{TREES} trees of {nodes} nodes in all, {ROWS} rows")
    against_onnxruntime(source, {"X": x[:ROWS]})


if __name__ == "__main__":
    main()
