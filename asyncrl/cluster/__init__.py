"""The head's side of a cluster: admit guests, and carry links to and from them."""
