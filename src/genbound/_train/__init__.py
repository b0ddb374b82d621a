"""The training loop, and regularisers that fit any loop."""
