"""What people do around runs: check an env, watch one, and plot the results."""
