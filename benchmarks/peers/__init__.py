"""The workloads, and a driver and a list of requirements for each library."""
