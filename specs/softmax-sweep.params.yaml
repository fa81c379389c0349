# The full sweep: gpurun apply specs/softmax.yaml --params specs/softmax-sweep.params.yaml
cols: [256, 1024, 4096, 16384, 32768, 50257, 65536, 131072, 262144]
dtype: both
