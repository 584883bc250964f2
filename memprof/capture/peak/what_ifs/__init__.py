"""What would lower a traced step's peak: each rule changes its blocks, and it is replayed."""
