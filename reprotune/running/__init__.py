"""What long work needs: checkpoints, progress, trackers and credentials."""
