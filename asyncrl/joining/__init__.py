"""A guest's side of a cluster: lend this host to a run or a pool."""
