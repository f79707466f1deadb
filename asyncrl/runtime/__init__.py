"""From specs to a supervised tree: which actors there are, where each lives, and its restarts."""
