"""The user's own task: any prompts, and rewards that are built in or written as for TRL."""
