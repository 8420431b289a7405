"""Backbones, which embed images and prompts, and victims, which map images to logits."""
