"""What is trained: reinforcement learning, supervised fine-tuning or distillation."""
