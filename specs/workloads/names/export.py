"""Export a checkpoint to $GPURUN_OUT/names.onnx and, with 4-bit matrices, to names.gguf.

Both files carry the alphabet and the vocabulary, so neither needs this code to be understood.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import gguf
import torch
from torch import nn

from ..outputs import out, write_metrics
from .model import ALPHABET, VOCABULARY, Restorer, letter_codes

ARCHITECTURE = "restorer"


def to_onnx(model: Restorer, path: Path) -> None:
    program = torch.onnx.export(
        model,
        # Two names, because the exporter takes a dimension of 1 for a constant.
        (letter_codes(["get_nxt_con", "usr_cnt"]),),
        input_names=["letters"],
        output_names=["logits"],
        dynamic_shapes=[{0: "names"}],
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props.update(alphabet=ALPHABET, vocabulary=json.dumps(VOCABULARY))
    program.save(path, external_data=False)


def to_gguf(model: Restorer, path: Path) -> None:
    writer = gguf.GGUFWriter(path, ARCHITECTURE)
    writer.add_embedding_length(model.width)
    writer.add_block_count(model.depth)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_string(f"{ARCHITECTURE}.alphabet", ALPHABET)
    writer.add_token_list(VOCABULARY)
    matrices = {f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    for name, weight in model.state_dict().items():
        kind = gguf.GGMLQuantizationType.Q4_0 if name in matrices else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    checkpoint = parser.parse_args().checkpoint
    model = Restorer.load(checkpoint)
    to_onnx(model, out("names.onnx"))
    to_gguf(model, out("names.gguf"))
    write_metrics(
        checkpoint_bytes=checkpoint.stat().st_size,
        onnx_bytes=out("names.onnx").stat().st_size,
        gguf_bytes=out("names.gguf").stat().st_size,
    )


if __name__ == "__main__":
    main()
