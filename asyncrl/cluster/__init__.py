"""Both ends of a cluster: the head that admits guests, and the guest that joins it."""
