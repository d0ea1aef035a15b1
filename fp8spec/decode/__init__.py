"""What runs on the device: the step, its drafters, and the state that the host writes for them."""
