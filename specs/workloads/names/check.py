"""Run both exported files on the held-out names, and measure how far each is from the checkpoint."""

from __future__ import annotations

import argparse
from pathlib import Path

import gguf
import onnxruntime  # type: ignore[import-untyped]
import torch
from torch import Tensor

from ..outputs import write_metrics
from .data import read
from .export import ARCHITECTURE
from .model import Restorer, agreement, letter_codes, spelled


def run_onnx(path: Path, letters: Tensor) -> Tensor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return torch.from_numpy(session.run(["logits"], {"letters": letters.numpy()})[0])


def load_gguf(path: Path) -> Restorer:
    """A model built from the file alone, with its 4-bit matrices expanded."""
    reader = gguf.GGUFReader(path)
    width, depth = (
        reader.fields[f"{ARCHITECTURE}.{key}"].contents() for key in ("embedding_length", "block_count")
    )
    model = Restorer(width, depth)
    model.load_state_dict(
        {item.name: torch.tensor(gguf.dequantize(item.data, item.tensor_type)) for item in reader.tensors}
    )
    return model.eval()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--data", "--checkpoint", "--exports"):
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()
    short, full = zip(*read(options.data / "held-out.tsv"), strict=True)
    letters = letter_codes(short)
    wanted = Restorer.load(options.checkpoint)(letters)

    def distance(logits: Tensor) -> dict[str, float]:
        return {
            "accuracy": agreement(spelled(logits), full),
            "agreement": agreement(spelled(logits), spelled(wanted)),
            "logit_error": float((logits - wanted).norm() / wanted.norm()),
        }

    write_metrics(
        checkpoint={"accuracy": agreement(spelled(wanted), full)},
        onnx=distance(run_onnx(options.exports / "names.onnx", letters)),
        gguf=distance(load_gguf(options.exports / "names.gguf")(letters)),
    )


if __name__ == "__main__":
    main()
