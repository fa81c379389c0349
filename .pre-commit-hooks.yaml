- id: gpurun-validate
  name: gpurun validate
  description: Check gpurun specs. Runs none of their code.
  entry: gpurun validate --partial
  language: python
  files: ^specs/.*\.ya?ml$
