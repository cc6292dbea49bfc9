- id: lstmdoctor
  name: lstmdoctor
  description: Check the recurrent models among the staged checkpoints.
  entry: lstmdoctor check --skip-others
  language: python
  files: '(?i)(\.(pt|pth|ckpt)(\.tar)?|\.safetensors|(^|/)pytorch_model\.bin)$'
  types: [file]
  require_serial: true # one process, so that torch is imported once
