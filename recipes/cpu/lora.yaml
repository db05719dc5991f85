# The demo with LoRA: 3.6% as many weights train, and the engine gets only those.
extends: demo.yaml
actor:
  lora_rank: 16
  lr: 1e-4 # adapters want about ten times the rate of full training
