# gpurun apply specs/train-export.yaml --params specs/train-export.smoke.yaml
names: 20000
epochs: 3
batch: 128
learning_rate: 0.006
width: 64
depth: 1
