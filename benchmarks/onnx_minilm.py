"""all-MiniLM-L6-v2 from its ONNX file, against onnxruntime on the CPU.

python -m benchmarks.onnx_minilm
"""

import numpy as np
from huggingface_hub import hf_hub_download

from .runtime import against_onnxruntime

BATCH, LENGTH = 8, 128


def main() -> None:
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (BATCH, LENGTH))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    print(f"MiniLM, {BATCH} × {LENGTH} tokens")
    against_onnxruntime(path, feeds, rounds=31)


if __name__ == "__main__":
    main()
