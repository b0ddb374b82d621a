"""The one training loop, and the penalties, projection and tracker that fit any loop."""
