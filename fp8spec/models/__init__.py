"""Model descriptions, checkpoint reading, and the forward pass."""
