# Run the study first, then: gpurun apply specs/softmax-block.yaml --follows latest
extends: softmax.yaml
name: softmax-block
description: >-
  The softmax study with one change: `row` may synchronise a block but not a cluster. What do clusters buy?

phases:
  check:
    oracle:
      variants:
        row: {setup: "kernels/softmax/cuda.py:row_in_block"}
  # The study's targets are for clusters, and a long row no longer fits on the chip.
  bench: {expect: null}
  latency: {expect: null}
  counters: {expect: null}
