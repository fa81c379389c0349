# gpurun apply specs/pretrain-mae.yaml --params specs/pretrain-mae.smoke.yaml
hours: 0.1
samples: 2048
epochs: 10
batch: 32
mask_ratio: 0.6
learning_rate: 0.005
width: 64
depth: 1
checkpoint_seconds: 1
