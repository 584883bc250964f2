"""Lists the tensors at a peak, and replays a step to see what would lower it."""
