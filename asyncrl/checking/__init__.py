"""`asyncrl check`: try an env, say what it breaks, and suggest how to train on it."""
