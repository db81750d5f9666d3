"""The back end on TRL: its trainers run in processes that Accelerate starts, and take their steps on request."""
