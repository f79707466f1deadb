"""From what the user typed to one spec: the settings, their sources, and the code they name."""
