"""Says what fills the peak."""
