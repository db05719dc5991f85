# The demo with LoRA: the adapters are 3.6% of the model's size, and the weight sync sends only them.
extends: demo.yaml
actor:
  lora_rank: 16
  lr: 1e-4 # LoRA needs about ten times the learning rate of full training
