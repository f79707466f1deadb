"""Turn a Stable-Baselines3 model into a run. Begin with `convert.py`."""
