"""The back end on Tinker, a hosted service that trains LoRA adapters."""
