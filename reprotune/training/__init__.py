"""The SFT and GRPO loops, written once on the back-end protocol."""
