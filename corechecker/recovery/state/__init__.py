"""What a checkpoint of ours holds, and how that is saved and loaded."""
